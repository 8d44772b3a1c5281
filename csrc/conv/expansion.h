// A pointwise convolution whose output is never stored: its reader computes what it needs.
//
// The blocks of mobile networks and transformers widen each voxel, and then narrow it again,
// perhaps after a depthwise convolution. The wide volume is most of their traffic to memory.
#pragma once

#include "conv/io.h"
#include "gemm/strided.h"

namespace layerkit::conv {

class Expansion {
 public:
  static constexpr Index kMostInputs = 128;

  // `kernel` is (inputs, outputs), and the outputs fill whole cache lines.
  Expansion(const VoxelReader& source, const Tensor& kernel, const Tensor& bias);

  // As the reader's. Offsets are those that the output would have.
  void read(const VoxelGrid& grid, Range channels, const Packed& to) const;
  const void* address(Index offset) const { return source_.address(offset * inputs_ / outputs_); }

 private:
  VoxelReader source_;
  Index inputs_, outputs_;
  OwnedStrips weights_;
  float* bias_;
};

}  // namespace layerkit::conv
