// The widest vector of floats that this build may use, through GCC's vector extensions.
#pragma once

#include <array>
#include <cstring>
#include <type_traits>
#include <utility>

#include "kernel.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#if defined(__SANITIZE_ADDRESS__)
// With a check at every access, the unrolled tiles would take many minutes to compile.
#define LAYERKIT_INLINE_LAMBDA
#else
#define LAYERKIT_INLINE_LAMBDA __attribute__((always_inline))
#endif
#define LAYERKIT_INLINE inline LAYERKIT_INLINE_LAMBDA

namespace layerkit {

#if defined(__AVX512F__) || defined(LAYERKIT_EMULATE_AVX512)
constexpr Index kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr Index kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr Index kLanes = 4, kRegisters = 32;
#else
constexpr Index kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(kLanes * sizeof(float))));
using IntVec = int32_t __attribute__((vector_size(kLanes * sizeof(float))));
using Words = uint32_t __attribute__((vector_size(sizeof(Vec))));

// Typed, unlike memcpy, so that the compiler knows that a store changes no pointer or index.
typedef float UnalignedVec __attribute__((vector_size(sizeof(Vec)), aligned(sizeof(float))));

LAYERKIT_INLINE Vec splat(float value) { return value - Vec{}; }
LAYERKIT_INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
LAYERKIT_INLINE void store(float* to, Vec value) { *reinterpret_cast<UnalignedVec*>(to) = value; }

LAYERKIT_INLINE IntVec lane_numbers() {
  IntVec numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Reads `count` booleans, or kLanes if that is less, as masks. The other lanes are false.
LAYERKIT_INLINE IntVec load_flags(const uint8_t* from, Index count) {
  uint8_t __attribute__((vector_size(kLanes))) bytes{};
  count >= kLanes ? std::memcpy(&bytes, from, kLanes) : std::memcpy(&bytes, from, count);
#if defined(__AVX512F__)
  return IntVec(_mm512_maskz_cvtepu8_epi32(0xffff, __m128i(bytes))) != 0;
#elif defined(__AVX2__)
  return IntVec(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(int64_t(bytes)))) != 0;
#else
  return __builtin_convertvector(bytes, IntVec) != 0;
#endif
}

#if defined(__AVX2__) && !defined(__AVX512F__)
LAYERKIT_INLINE __m256i first_lanes(Index count) {
  return __m256i(lane_numbers() < static_cast<int32_t>(count));
}
#endif

// Reads `count` floats, or kLanes if that is less. The other lanes are zero.
LAYERKIT_INLINE Vec load(const float* from, Index count) {
  if (__builtin_expect(count >= kLanes, true)) return load(from);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(from, first_lanes(count));
#else
  float lanes[kLanes] = {};
  for (Index lane = 0; lane < count; ++lane) lanes[lane] = from[lane];
  return load(lanes);
#endif
}

// Writes the first `count` lanes, or all if there are fewer.
LAYERKIT_INLINE void store(float* to, Vec value, Index count) {
  if (__builtin_expect(count >= kLanes, true)) return store(to, value);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, value);
#else
  // AVX2's masked store is microcoded on AMD.
  float lanes[kLanes];
  store(lanes, value);
  Index done = 0;
#pragma GCC unroll 4
  for (Index piece = kLanes / 2; piece > 0; piece /= 2) {
    if (count & piece) {
      std::memcpy(to + done, lanes + done, piece * sizeof(float));
      done += piece;
    }
  }
#endif
}

// As `store`, but past the caches where the CPU can: the old line is then not read first. Call
// `finish_streaming` before another thread may read it.
LAYERKIT_INLINE void stream_to(float* to, Vec value, Index count) {
#if defined(__AVX2__)
  if (count >= kLanes && reinterpret_cast<uintptr_t>(to) % sizeof(Vec) == 0) {
#if defined(__AVX512F__)
    return _mm512_stream_ps(to, value);
#else
    return _mm256_stream_ps(to, value);
#endif
  }
#endif
  store(to, value, count);
}

LAYERKIT_INLINE void finish_streaming() {
#if defined(__AVX2__)
  _mm_sfence();
#endif
}

// Starts to load what lies `ahead` floats past `from`, which may be outside the array.
LAYERKIT_INLINE void prefetch(const float* from, Index ahead) {
  __builtin_prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + ahead * sizeof(float)));
}

// Returns `pointer`, and moves it on. The compiler cannot see through this, and so cannot compute
// more addresses ahead than there are registers.
template <typename Element>
LAYERKIT_INLINE Element* advance(Element*& pointer, Index pitch) {
  Element* const current = pointer;
  pointer += pitch;
  asm("" : "+r"(pointer));
  return current;
}

// Whole vectors, so up to one past `count`. A short run does not repay a call of memset.
LAYERKIT_INLINE void zero_vectors(float* to, Index count) {
  for (float* const end = to + count; to < end;) store(advance(to, kLanes), Vec{});
}

// Both give `b` if either is NaN. GCC would compare and blend, which takes three times as long.
LAYERKIT_INLINE Vec larger(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}
LAYERKIT_INLINE Vec smaller(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xffff, a, b);
#elif defined(__AVX2__)
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}

// Lane n of the result is lane indices[n] % kLanes of `value`.
LAYERKIT_INLINE Vec permuted(Vec value, IntVec indices) {
#if defined(__clang__)
  Vec result;
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = value[indices[lane] & (kLanes - 1)];
  return result;
#else
  return __builtin_shuffle(value, indices);
#endif
}

LAYERKIT_INLINE float sum_lanes(Vec value) {
  using Quad = float __attribute__((vector_size(4 * sizeof(float))));
  Quad quads[kLanes / 4];
  std::memcpy(quads, &value, sizeof value);
  Quad sum = quads[0];
  for (Index quad = 1; quad < kLanes / 4; ++quad) sum += quads[quad];
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

LAYERKIT_INLINE bool all_finite(Vec value) {
  // The others become NaN.
  const Vec zeros = value * 0;
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(zeros, zeros, _CMP_UNORD_Q) == 0;
#elif defined(__AVX2__)
  return _mm256_movemask_ps(Vec(zeros != zeros)) == 0;
#else
  return sum_lanes(zeros) == 0;
#endif
}

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

template <typename Body, int... kIndices>
LAYERKIT_INLINE void unrolled(const Body& body, std::integer_sequence<int, kIndices...>) {
  (body(Constant<kIndices>{}), ...);
}

// Calls body(Constant<i>) for i < kCount, so that arrays indexed by i can live in registers.
template <int kCount, typename Body>
LAYERKIT_INLINE void unrolled(const Body& body) {
  unrolled(body, std::make_integer_sequence<int, kCount>{});
}

// Calls body(Constant<value>), for a value from kLeast to kMost.
template <int kLeast, int kMost, typename Body>
LAYERKIT_INLINE void as_constant(Index value, const Body& body) {
  if constexpr (kLeast == kMost) {
    body(Constant<kLeast>{});
  } else if (value == kLeast) {
    body(Constant<kLeast>{});
  } else {
    as_constant<kLeast + 1, kMost>(value, body);
  }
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

}  // namespace layerkit
