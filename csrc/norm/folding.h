// Narrow rows are folded, several into one, so that they fill whole vectors.
#pragma once

#include <numeric>

#include "simd.h"

namespace layerkit {

// How many floats ahead a pass over the rows prefetches.
constexpr Index kFetchAhead = 512;

// The width of a folded row, in a matrix of `size` entries.
inline Index folded_width(Index columns, Index size) {
  constexpr Index kLeastUnfolded = 128;
  const Index folded = std::lcm(columns, kLanes);
  return columns < kLeastUnfolded && folded <= size ? folded : columns;
}

// Repeats a value for each column along a folded row.
inline void fold(const float* from, Index columns, float* to, Index width) {
  for (Index copy = 0; copy < width; copy += columns) std::copy_n(from, columns, to + copy);
}

}  // namespace layerkit
