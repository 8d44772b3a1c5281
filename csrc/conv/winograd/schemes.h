// The tile sizes that Winograd's method is compiled for, each with its five transforms.
#pragma once

#include <array>

#include "kernel.h"

namespace layerkit::conv::winograd {

constexpr Index kMostPoints = 36, kMostTaps = 25;

// A transform takes so many `vectors` of channels at each place of a tile, and keeps the tile's
// points `pitch` floats apart.
using ToPoints = void (*)(const float* tile, Index row_pitch, Index column_pitch, Index vectors,
                          float* points, Index pitch);
// Returns false if a result is not finite, and may do so if one is nearly too large.
using FromPoints = bool (*)(const float* points, Index pitch, Index vectors, float* tile,
                            Index row_pitch, Index column_pitch);

struct Scheme {
  // Down and across a tile.
  std::array<Index, 2> points, taps;

  ToPoints from_input, from_weights;
  FromPoints to_output;
  // For the kernel gradient.
  ToPoints from_output;
  FromPoints to_weights;

  Index outputs(size_t axis) const { return points[axis] - taps[axis] + 1; }
  Index size() const { return points[0] * points[1]; }
};

const std::vector<Scheme>& schemes();

}  // namespace layerkit::conv::winograd
