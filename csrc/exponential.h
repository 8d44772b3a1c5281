// The one vector exponential, of activations, recurrent cells and attention.
//
// `V` is a Vec or a VecGroup.
#pragma once

#include "vec_group.h"

namespace layerkit {

// The highest coefficient comes first.
template <typename V, typename... Floats>
LAYERKIT_INLINE V polynomial(const V& x, float highest, float next, Floats... others) {
  V sum = x * highest + next;
  ((sum = sum * x + float(others)), ...);
  return sum;
}

// eˣ = power·(1 + rest), where `power` is a whole power of two, and `rest` is accurate near zero
// too. The result is right to a relative 1e-7. It is zero below 2⁻¹²⁶, and stops at e⁸⁸, whose
// reciprocal is flushed to zero. NaN stays NaN.
template <bool kMayBeLarge, typename V, typename Join>
LAYERKIT_INLINE V exponential(V x, const Join& join) {
  // A float of this size holds integers, in its lowest bits. The 127 is the exponent's bias.
  constexpr float kRounder = 0x1.8p23f + 127;
  x = each([](Vec v) LAYERKIT_INLINE_LAMBDA { return larger(splat(-88), v); }, x);
  if constexpr (kMayBeLarge) {
    x = each([](Vec v) LAYERKIT_INLINE_LAMBDA { return smaller(splat(88), v); }, x);
  }
  // x = n·ln 2 + r, with ln 2 in two parts of which the first multiplies exactly.
  const V rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
  const V r = x - n * 0.693359375f + n * 2.12194440e-4f;
  const V power = each([](Vec v) LAYERKIT_INLINE_LAMBDA { return Vec(Words(v) << 23); }, rounded);
  return join(power, r * polynomial(r, 0.00138814143f, 0.00836914034f, 0.0416672506f, 0.166665056f,
                                    0.499999978f, 1.00000001f));
}

template <bool kMayBeLarge = true, typename V>
LAYERKIT_INLINE V exp(const V& x) {
  return exponential<kMayBeLarge>(
      x, [](const V& power, const V& rest) LAYERKIT_INLINE_LAMBDA { return power * rest + power; });
}

template <typename V>
LAYERKIT_INLINE V exp_minus_one(const V& x) {
  return exponential<true>(x, [](const V& power, const V& rest)
                                  LAYERKIT_INLINE_LAMBDA { return power * rest + (power - 1.f); });
}

template <typename V>
LAYERKIT_INLINE V sigmoid(const V& x) {
  return 1.f / (exp(0.f - x) + 1.f);
}

LAYERKIT_INLINE Vec tanh(Vec x) {
  const Vec grown = exp_minus_one(x + x);
  return grown / (grown + 2.f);
}

}  // namespace layerkit
