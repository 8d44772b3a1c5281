// Copies weights into the order in which gemm/strided.h reads them. Each gate is padded to whole
// vectors.
#pragma once

#include "recurrent/layer.h"

namespace layerkit::recurrent {

// Copies `gates` runs of `size` floats, and pads each with zeros to whole vectors.
inline void copy_padded(float* to, const float* from, Index size, Index gates = 1) {
  for (Index gate = 0; gate < gates; ++gate, from += size) {
    for (Index unit = 0; unit < size; unit += kLanes, to += kLanes) {
      store(to, load(from + unit, size - unit));
    }
  }
}

// `kernel` is (depth, gates * size).
inline void pack(Team& team, Strips to, const float* kernel, Index depth, Index size, Index gates) {
  // Few rows at a time: a power of two apart, more would evict each other from L1.
  constexpr Index kRows = 4;
  for_each_rows(team, depth, [&](Range rows, Index) {
    for (Index first = rows.first; first < rows.end; first += kRows) {
      for (Index gate = 0, strip = 0; gate < gates; ++gate) {
        for (Index unit = 0; unit < size; unit += kLanes, ++strip) {
          for (Index row = first; row < std::min(first + kRows, rows.end); ++row) {
            const float* from = kernel + (row * gates + gate) * size + unit;
            store(to.at(row, strip), load(from, size - unit));
          }
        }
      }
    }
  });
}

inline void pack_transposed(Team& team, Strips to, const float* kernel, Index depth, Index size,
                            Index gates) {
  const Index vectors = ceil_div(size, kLanes);
  team.for_each(ceil_div(depth, kLanes), [&](Index strip, Index) {
    for (Index vector = 0; vector < gates * vectors; ++vector) {
      const Index unit = vector % vectors * kLanes, column = vector / vectors * size + unit;
      std::array<Vec, kLanes> square{};
      for (Index lane = 0, row = strip * kLanes; lane < kLanes && row < depth; ++lane, ++row) {
        square[lane] = load(kernel + row * gates * size + column, size - unit);
      }
      store_each(to.at(vector * kLanes, strip), kLanes, transposed(square));
    }
  });
}

}  // namespace layerkit::recurrent
