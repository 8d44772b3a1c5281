// Split-K: a kernel gradient's sum over all voxels, cut into slices that are added in a fixed
// order.
#pragma once

#include "conv/correlation.h"
#include "conv/io.h"
#include "scratch.h"

namespace layerkit::conv {

class SlicedGradient {
 public:
  SlicedGradient(WeightWriter total, const Phase& phase, Index slices)
      : total_(total),
        slices_(slices),
        size_(phase.axes[1].taps * phase.axes[1].tap_pitch),
        others_(size_, slices - 1) {}

  // Where a slice writes its share, in the kernel's own layout.
  WeightWriter share(Index slice) const {
    return slice == 0 ? total_ : WeightWriter(others_.part(slice - 1));
  }

  void add_up(const Workers& workers) const {
    if (slices_ == 1) return;
    workers.parallel_for(ceil_div(size_, kTaskFloats), [&](Index task, Index) {
      const Index first = task * kTaskFloats, end = std::min(first + kTaskFloats, size_);
      for (Index slice = 1; slice < slices_; ++slice)
        total_.add(first, end, others_.part(slice - 1));
    });
  }

 private:
  static constexpr Index kTaskFloats = 4096;

  WeightWriter total_;
  Index slices_, size_;
  Scratch<> others_;
};

}  // namespace layerkit::conv
