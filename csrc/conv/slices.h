// Split-K: a kernel gradient's sum over all voxels, cut into slices that are added in a fixed
// order.
#pragma once

#include "conv/io.h"
#include "scratch.h"

namespace layerkit::conv {

class SlicedGradient {
 public:
  SlicedGradient(const Tensor& total, Index slices)
      : total_(total),
        streams_(is_worth_streaming(total)),
        slices_(slices),
        size_(total.size()),
        shares_(size_, slices > 1 ? slices : 0) {}

  // Where a slice writes its share, in the kernel's own layout.
  WeightWriter share(Index slice) const {
    return slices_ == 1 ? WeightWriter(total_, streams_)
                        : WeightWriter(Elements(shares_.part(slice)));
  }

  void add_up(const Workers& workers) const {
    if (slices_ == 1) return;
    workers.parallel_for(ceil_div(size_, kTaskFloats), [&](Index task, Index) {
      const Index first = task * kTaskFloats, end = std::min(first + kTaskFloats, size_);
      float* sums = shares_.part(0);
      for (Index slice = 1; slice < slices_; ++slice) {
        const float* share = shares_.part(slice);
        for (Index at = first; at < end; at += kLanes) {
          store(sums + at, load(sums + at) + load(share + at));
        }
      }
      for (Index at = first; at < end; at += kLanes) total_.store(at, load(sums + at), end - at);
    });
  }

 private:
  static constexpr Index kTaskFloats = 4096;

  Elements total_;
  bool streams_;
  Index slices_, size_;
  Scratch<> shares_;
};

}  // namespace layerkit::conv
