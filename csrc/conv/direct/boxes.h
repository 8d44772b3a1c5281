// The direct method's blocking of the volume: boxes of outputs, and the layout of their inputs.
#pragma once

#include "conv/blocking.h"

namespace layerkit::conv::direct {

using Box = std::array<Range, kAxes>;

inline Index volume(const Extents& extents) {
  return extents[0] * extents[1] * extents[2] * extents[3];
}

// The packed inputs of a box, as [sample][depth][height][width][channel].
//
// They include the padding's zeros and stay in the second-level cache. So the GEMM needs no bounds,
// and a register tile may run on from one line of voxels to the next.
struct InputLayout {
  // Its offsets in the packed inputs and in the weights.
  struct Tap {
    Index input, weights;
  };

  // For boxes of up to `extents`, with `voxel_pitch` floats for each voxel.
  InputLayout(const Phase& phase, const Extents& extents, Index voxel_pitch);

  Index size() const { return pitches[0] * axes[0].length; }

  // Lists, for each output of `box`, the offset of its first input. Returns their number.
  Index list_inputs(const Box& box, Index* offsets) const;
  // Likewise, in the input array itself.
  Index list_unpacked_inputs(const Box& box, Index* offsets) const;
  // Lists, for each output of `box`, its offset in the output array.
  void list_outputs(const Box& box, Index* offsets) const;

  Phase phase;
  std::array<PackedAxis, kAxes> axes;
  Extents pitches;
  std::vector<Tap> taps;
};

// Cuts the outputs of some phases into nearly equal boxes.
class Boxes {
 public:
  // Aims at `wanted` boxes or more, each with at most `most_outputs`.
  Boxes(const std::vector<Phase>& phases, Index voxel_pitch, Index most_outputs, Index wanted);

  Index count() const { return volume(cuts_); }
  // Of the largest box.
  const Extents& extents() const { return extents_; }
  Box box(Index index, const Phase& phase) const;

 private:
  Extents outputs_, extents_, cuts_;
};

}  // namespace layerkit::conv::direct
