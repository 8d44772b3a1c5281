// The kernel gradient's sum over all voxels, cut into slices that are added in a fixed order.
#pragma once

#include "conv/algorithms.h"
#include "scratch.h"

namespace layerkit::conv {

class Slices {
 public:
  // `most` is how many slices the volume is worth. Blocks of channels are tasks too, and need no
  // extra sum, so a large kernel gets few slices, and the scratch stays small.
  Slices(const Operands& operands, const Phase& phase, Index blocks, Index most)
      : count(std::clamp<Index>(most, 1, ceil_div(kEnoughTasks, blocks))),
        total_(operands.weights),
        size_(phase.lines[1].taps * phase.lines[1].tap_pitch),
        others_(size_, count - 1) {}

  // Where a slice writes its share of the gradient, in the kernel's own layout.
  float* weights(Index slice) const { return slice == 0 ? total_ : others_.part(slice - 1); }

  void add_up(const Workers& workers) const {
    if (count == 1) return;
    workers.parallel_for(ceil_div(size_, kTaskFloats), [&](Index task, Index) {
      const Index first = task * kTaskFloats, end = std::min(first + kTaskFloats, size_);
      for (Index slice = 1; slice < count; ++slice) {
        const float* share = weights(slice);
        for (Index at = first; at < end; ++at) total_[at] += share[at];
      }
    });
  }

  const Index count;

 private:
  static constexpr Index kTaskFloats = 4096;

  float* total_;
  Index size_;
  Scratch<> others_;
};

}  // namespace layerkit::conv
