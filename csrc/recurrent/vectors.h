// Moves small groups of vectors, such as one for each gate.
#pragma once

#include <array>

#include "simd.h"

namespace layerkit::recurrent {

template <int kCount>
LAYERKIT_INLINE std::array<Vec, kCount> load_each(const float* first, Index pitch) {
  std::array<Vec, kCount> values;
  unrolled<kCount>([&](auto n) LAYERKIT_INLINE_LAMBDA { values[n] = load(first + n * pitch); });
  return values;
}

template <size_t kCount>
LAYERKIT_INLINE void store_each(float* first, Index pitch, const std::array<Vec, kCount>& values) {
  unrolled<kCount>([&](auto n) LAYERKIT_INLINE_LAMBDA { store(first + n * pitch, values[n]); });
}

// At most `count` floats from the same place in each array.
template <size_t kCount>
LAYERKIT_INLINE std::array<Vec, kCount> load_from_each(const std::array<float*, kCount>& arrays,
                                                       Index at, Index count) {
  std::array<Vec, kCount> values;
  unrolled<kCount>([&](auto n) LAYERKIT_INLINE_LAMBDA { values[n] = load(arrays[n] + at, count); });
  return values;
}

}  // namespace layerkit::recurrent
