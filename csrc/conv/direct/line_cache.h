// The lines of input that a depthwise convolution is passing over, where it cannot read them in
// place. Each is converted, or computed by the fused ops, once for all the outputs that read it.
#pragma once

#include "conv/io.h"
#include "scratch.h"

namespace layerkit::conv::direct {

class LineCache {
 public:
  // Each worker has so many slots, for a run of up to `voxels` each.
  LineCache(const VoxelReader& input, Index channels, Index slots, Index voxels, Index workers)
      : input_(input),
        channels_(channels),
        slot_pitch_(spread(voxels * channels + kLanes)),
        floats_(slots * slot_pitch_, workers),
        runs_(slots, workers) {
    for (Index worker = 0; worker < workers; ++worker) {
      std::fill_n(runs_.part(worker), slots, Range{0, 0});
    }
  }

  // So many voxels from `offset`, side by side. They stay until their slot gets others.
  const float* read(Index offset, Index voxels, Index slot, Index worker) const {
    float* const floats = floats_.part(worker) + slot * slot_pitch_;
    Range& held = runs_.part(worker)[slot];
    if (held.first != offset || held.size() != voxels) {
      held = {offset, offset + voxels};
      input_.read({offset, 1, 0, voxels, channels_}, {0, channels_}, {floats, 0, channels_});
    }
    return floats;
  }

 private:
  const VoxelReader& input_;
  const Index channels_, slot_pitch_;
  const Scratch<> floats_;
  const Scratch<Range> runs_;
};

}  // namespace layerkit::conv::direct
