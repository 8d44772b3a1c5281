// The one vector exponential, of activations, recurrent cells and attention.
//
// `V` is a Vec or a VecGroup.
#pragma once

#include "vec_group.h"

namespace layerkit {

constexpr float kLog2E = 1.44269504f;

// The highest coefficient comes first.
template <typename V, typename... Floats>
LAYERKIT_INLINE V polynomial(const V& x, float highest, float next, Floats... others) {
  V sum = x * highest + next;
  ((sum = sum * x + float(others)), ...);
  return sum;
}

// 2ˣ = power + rest, where `power` is a whole power of two, and `rest` is accurate near zero too.
// The result is right to a relative 1e-7. It is zero below 2⁻¹²⁶, and stops at 2¹²⁷, whose
// reciprocal is flushed to zero. NaN stays NaN.
template <bool kMayBeLarge, typename V, typename Join>
LAYERKIT_INLINE V exponential(V x, const Join& join) {
  // A float of this size holds integers, in its lowest bits. The 127 is the exponent's bias.
  constexpr float kRounder = 0x1.8p23f + 127;
  x = each([](Vec v) LAYERKIT_INLINE_LAMBDA { return larger(splat(-127), v); }, x);
  if constexpr (kMayBeLarge) {
    x = each([](Vec v) LAYERKIT_INLINE_LAMBDA { return smaller(splat(127), v); }, x);
  }
  const V rounded = x + kRounder, fraction = x - (rounded - kRounder);
  const V power = each([](Vec v) LAYERKIT_INLINE_LAMBDA { return Vec(Words(v) << 23); }, rounded);
  return join(power, power * fraction * polynomial(fraction, 0.000153952611f, 0.00133907097f, 0.00961826324f, 0.055503575f, 0.240226496f, 0.693147188f));
}

template <bool kMayBeLarge = true, typename V>
LAYERKIT_INLINE V two_to_the(const V& x) {
  return exponential<kMayBeLarge>(
      x, [](const V& power, const V& rest) LAYERKIT_INLINE_LAMBDA { return rest + power; });
}

template <typename V>
LAYERKIT_INLINE V two_to_the_minus_one(const V& x) {
  return exponential<true>(
      x, [](const V& power, const V& rest) LAYERKIT_INLINE_LAMBDA { return rest + (power - 1.f); });
}

template <typename V>
LAYERKIT_INLINE V sigmoid(const V& x) {
  return 1.f / (two_to_the(x * -kLog2E) + 1.f);
}

LAYERKIT_INLINE Vec tanh(Vec x) {
  const Vec grown = two_to_the_minus_one(x * (2 * kLog2E));
  return grown / (grown + 2.f);
}

}  // namespace layerkit
