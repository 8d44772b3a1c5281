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

// Alternates the lanes of `a` and `b`, from lane kFirst of each.
template <int kFirst, int... kIndices>
LAYERKIT_INLINE Vec interleaved(Vec a, Vec b, std::integer_sequence<int, kIndices...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFirst + kIndices / 2 + kIndices % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, IntVec{(kFirst + kIndices / 2 + kIndices % 2 * kLanes)...});
#endif
}

// Interleaving the two halves rotates the bits of an element's index by one. So many rotations
// swap its row and its lane.
LAYERKIT_INLINE std::array<Vec, kLanes> transposed(std::array<Vec, kLanes> rows) {
  constexpr int kHalf = kLanes / 2;
  constexpr auto kEveryLane = std::make_integer_sequence<int, kLanes>{};
  unrolled<__builtin_ctz(kLanes)>([&](auto) LAYERKIT_INLINE_LAMBDA {
    const std::array<Vec, kLanes> old = rows;
    unrolled<kHalf>([&](auto n) LAYERKIT_INLINE_LAMBDA {
      rows[2 * n] = interleaved<0>(old[n], old[n + kHalf], kEveryLane);
      rows[2 * n + 1] = interleaved<kHalf>(old[n], old[n + kHalf], kEveryLane);
    });
  });
  return rows;
}

}  // namespace layerkit::recurrent
