#include "conv/expansion.h"

namespace layerkit::conv {

Expansion::Expansion(const VoxelReader& source, const Tensor& kernel, const Tensor& bias)
    : source_(source),
      inputs_(kernel.shape[0]),
      outputs_(kernel.shape[1]),
      weights_(inputs_, outputs_ / kLanes),
      bias_(bias.as()) {
  if (inputs_ > kMostInputs || outputs_ % kLineFloats != 0) {
    throw std::invalid_argument("the expansion's kernel has a shape that is not supported");
  }
  for (Index strip = 0; strip < outputs_ / kLanes; ++strip) {
    WeightReader(kernel).read({strip * kLanes, inputs_, outputs_, kLanes, 1}, weights_.at(0, strip),
                              kLanes);
  }
}

void Expansion::read(const VoxelGrid& grid, Range channels, const Packed& to) const {
  constexpr Index kVoxelsAtOnce = 24;
  alignas(kCacheLineBytes) float voxels[kVoxelsAtOnce * kMostInputs];
  const Index pitch = round_up(inputs_, kLanes), strip = channels.first / kLanes;
  for (Index row = 0; row < grid.rows; ++row) {
    for (Index column = 0; column < grid.columns; column += kVoxelsAtOnce) {
      const Index count = std::min(kVoxelsAtOnce, grid.columns - column);
      const Index first = grid.offset + row * grid.row_pitch + column * grid.column_pitch;
      source_.read(
          {first / outputs_ * inputs_, 1, 0, count, grid.column_pitch / outputs_ * inputs_},
          {0, inputs_}, {voxels, 0, pitch});
      multiply({count, inputs_, channels.size() / kLanes}, {voxels, pitch}, weights_.from(0, strip),
               {bias_ + channels.first},
               {to.data + row * to.row_pitch + column * to.column_pitch, to.column_pitch});
    }
  }
}

}  // namespace layerkit::conv
