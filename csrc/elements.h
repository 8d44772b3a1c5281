// Reads and writes float32, bfloat16 and float16 as vectors of floats.
//
// The type is looked at for every vector. That branch is always predicted, and costs less than a
// copy of each loop for each type would add to the build.
#pragma once

#include "simd.h"

namespace layerkit {

using Halves = uint16_t __attribute__((vector_size(sizeof(Vec) / 2)));

LAYERKIT_INLINE Vec from_bfloat16(Halves halves) {
  return Vec(__builtin_convertvector(halves, Words) << 16);
}

// Both narrowings round to the nearest, and a tie to even.
LAYERKIT_INLINE Halves to_bfloat16(Vec value) {
  const Words bits = Words(value), rounded = bits + 0x7fff + (bits >> 16 & 1);
  return __builtin_convertvector((value == value ? rounded : bits | 1 << 22) >> 16, Halves);
}

// A float32's exponent has a bias that is 112 larger, and its fraction has 13 more bits.
constexpr uint32_t kRebias = 112 << 23, kLeastNormalFloat16 = 113 << 23;

LAYERKIT_INLINE Vec from_float16(Halves halves) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(halves));
#elif defined(__F16C__)
  return _mm256_cvtph_ps(__m128i(halves));
#else
  const Words bits = __builtin_convertvector(halves, Words), size = bits & 0x7fff;
  const Words normal = (size << 13) + kRebias;
  const Words subnormal = Words(__builtin_convertvector(IntVec(size), Vec) * 0x1p-24f);
  const Words magnitude = size >= 0x7c00 ? normal + kRebias : size < 0x400 ? subnormal : normal;
  return Vec(magnitude | (bits & 0x8000) << 16);
#endif
}

LAYERKIT_INLINE Halves to_float16(Vec value) {
#if defined(__AVX512F__)
  return Halves(_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__F16C__)
  return Halves(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#else
  const Words bits = Words(value), size = bits & 0x7fffffff;
  const Words normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
  // Beside 0.5, a float32's last bit is worth that of a subnormal float16.
  const Words subnormal = Words(Vec(size) + 0.5f) - Words(splat(0.5f));
  const Words finite = size < kLeastNormalFloat16 ? subnormal : normal;
  const Words magnitude = value != value ? Words{} + 0x7e00 : finite > 0x7c00 ? 0x7c00 : finite;
  return __builtin_convertvector(magnitude | (bits >> 16 & 0x8000), Halves);
#endif
}

// An array of any of the three. Offsets count elements, and a `count` is as in simd.h.
class Elements {
 public:
  Elements() = default;
  explicit Elements(float* data) : data_(data) {}
  explicit Elements(const Tensor& tensor) : data_(tensor.data), type_(tensor.type) {}

  explicit operator bool() const { return data_ != nullptr; }
  // Null for the other types.
  float* floats() const { return is_float32() ? static_cast<float*>(data_) : nullptr; }

  // `at` may lie outside the array.
  LAYERKIT_INLINE const void* address(Index at) const {
    return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(data_) +
                                   at * (is_float32() ? 4 : 2));
  }
  LAYERKIT_INLINE void prefetch(Index at) const { __builtin_prefetch(address(at)); }

  LAYERKIT_INLINE Vec load(Index at, Index count = kLanes) const {
    if (is_float32()) return layerkit::load(static_cast<float*>(data_) + at, count);
    const uint16_t* from = static_cast<uint16_t*>(data_) + at;
    Halves halves{};
    if (count >= kLanes) {
      std::memcpy(&halves, from, sizeof halves);
    } else {
      halves = load_some(from, count);
    }
    return type_ == Type::kBFloat16 ? from_bfloat16(halves) : from_float16(halves);
  }

  LAYERKIT_INLINE void store(Index at, Vec value, Index count = kLanes) const {
    if (is_float32()) return layerkit::store(static_cast<float*>(data_) + at, value, count);
    uint16_t* to = static_cast<uint16_t*>(data_) + at;
    const Halves halves = type_ == Type::kBFloat16 ? to_bfloat16(value) : to_float16(value);
    if (count >= kLanes) {
      std::memcpy(to, &halves, sizeof halves);
    } else {
      store_some(to, halves, count);
    }
  }

  // As simd.h's `stream_to`.
  LAYERKIT_INLINE void stream(Index at, Vec value, Index count = kLanes) const {
    is_float32() ? stream_to(static_cast<float*>(data_) + at, value, count)
                 : store(at, value, count);
  }

 private:
  LAYERKIT_INLINE bool is_float32() const {
    return __builtin_expect(type_ == Type::kFloat32, true);
  }

#if defined(__AVX512F__)
  static LAYERKIT_INLINE Halves load_some(const uint16_t* from, Index count) {
    return Halves(_mm256_maskz_loadu_epi16((1u << count) - 1, from));
  }
  static LAYERKIT_INLINE void store_some(uint16_t* to, Halves halves, Index count) {
    _mm256_mask_storeu_epi16(to, (1u << count) - 1, __m256i(halves));
  }
#else
  static __attribute__((noinline, cold)) Halves load_some(const uint16_t* from, Index count) {
    Halves halves{};
    std::memcpy(&halves, from, count * sizeof *from);
    return halves;
  }
  static __attribute__((noinline, cold)) void store_some(uint16_t* to, Halves halves, Index count) {
    std::memcpy(to, &halves, count * sizeof *to);
  }
#endif

  void* data_ = nullptr;
  Type type_ = Type::kFloat32;
};

// A result of 8 MiB would leave the last cache before it is read, beside the arrays that made it.
// It is stored past the caches, which spares reading each line first.
inline bool is_worth_streaming(const Tensor& result) { return result.size() >= 1 << 21; }

}  // namespace layerkit
