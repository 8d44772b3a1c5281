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

constexpr float kLog2OfE = 1.44269504f;
// A float of this size holds integers, in its lowest bits. The 127 is the exponent's bias.
constexpr float kRounder = 0x1.8p23f + 127;

// 2ⁿ⁺ʳ = power·(1 + r·ratio), where `rounded` is kRounder + n, and r is at most ½ in size. An n of
// -127 gives zero, and 128 gives infinity. NaN stays NaN.
template <typename V>
struct Exponential {
  LAYERKIT_INLINE Exponential(const V& rounded, const V& r)
      : power(each([](Vec v) LAYERKIT_INLINE_LAMBDA { return Vec(Words(v) << 23); }, rounded)),
        r(r),
        ratio(polynomial(r, 0.000154035118f, 0.00133907355f, 0.0096182375f, 0.0555035743f,
                         0.240226498f, 0.693147188f)) {}

  LAYERKIT_INLINE V value() const { return power * (r * ratio + 1.f); }
  LAYERKIT_INLINE V minus_one() const { return power * (r * ratio) + (power - 1.f); }

  V power, r, ratio;
};

// 2^(x·factor). It is right to a relative 1e-7, for an x that is off by its own rounding.
template <typename V>
LAYERKIT_INLINE Exponential<V> exponential(const V& x, float factor) {
  const V rounded = x * factor + kRounder;
  return {rounded, x * factor - (rounded - kRounder)};
}

template <typename V>
LAYERKIT_INLINE V at_least(float low, const V& x) {
  return each([=](Vec v) LAYERKIT_INLINE_LAMBDA { return larger(splat(low), v); }, x);
}
template <typename V>
LAYERKIT_INLINE V at_most(float high, const V& x) {
  return each([=](Vec v) LAYERKIT_INLINE_LAMBDA { return smaller(splat(high), v); }, x);
}

// It is zero below 2⁻¹²⁶, and stops at e⁸⁸, whose reciprocal is flushed to zero.
template <bool kMayBeLarge = true, typename V>
LAYERKIT_INLINE V exp(const V& x) {
  return exponential(at_least(-88, kMayBeLarge ? at_most(88, x) : x), kLog2OfE).value();
}

template <typename V>
LAYERKIT_INLINE V exp_minus_one(const V& x) {
  return exponential(at_least(-88, at_most(88, x)), kLog2OfE).minus_one();
}

// 1 + e⁻ˣ, which is infinite at the low end.
template <typename V>
LAYERKIT_INLINE V sigmoid_divisor(const V& x) {
  return exponential(at_least(-88.7f, at_most(88, x)), -kLog2OfE).value() + 1.f;
}

// A gate that is nearly shut keeps all its digits: -x = n·ln 2 + rest, with ln 2 in two parts of
// which the first multiplies exactly.
LAYERKIT_INLINE Vec sigmoid(Vec x) {
  x = at_least(-88, at_most(88, x));
  const Vec rounded = kRounder - x * kLog2OfE, n = rounded - kRounder;
  const Vec r = (x + n * 0.693359375f - n * 2.12194440e-4f) * -kLog2OfE;
  return 1.f / (Exponential(rounded, r).value() + 1.f);
}

LAYERKIT_INLINE Vec tanh(Vec x) {
  const Vec grown = exp_minus_one(x + x);
  return grown / (grown + 2.f);
}

}  // namespace layerkit
