// The activations that a kernel can apply on its way. Mirrors _graph/layers/activation.py.
//
// Each maps zero to zero, so the lanes of a vector that hold no channel stay zero.
#pragma once

#include "simd.h"

namespace layerkit {

LAYERKIT_INLINE Vec polynomial(Vec x, std::initializer_list<float> highest_first) {
  Vec sum = splat(*highest_first.begin());
#pragma GCC unroll 16
  for (size_t k = 1; k < highest_first.size(); ++k) sum = sum * x + highest_first.begin()[k];
  return sum;
}

// To a relative 2e-7. It is zero below 2⁻¹²⁶, and infinite above 2¹²⁷.
LAYERKIT_INLINE Vec two_to_the(Vec x) {
  const auto near_zero = [](Vec rest) LAYERKIT_INLINE_LAMBDA {
    return polynomial(rest,
                      {1.32647461e-3f, 9.6715204e-3f, 0.0555073377f, 0.24022242f, 0.693146978f, 1});
  };
#if defined(__AVX512F__)
  const Vec rest = _mm512_maskz_reduce_ps(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
  return _mm512_maskz_scalef_ps(0xffff, near_zero(rest), x - rest);
#else
  // A float of this size holds integers, in its lowest bits. The 127 is the exponent's bias.
  constexpr float kRounder = 0x1.8p23f + 127;
  x = x < -127 ? splat(-127) : x;
  x = x > 128 ? splat(128) : x;
  const Vec rounded = x + kRounder;
  return near_zero(x - (rounded - kRounder)) * Vec((IntVec(rounded) & 0xff) << 23);
#endif
}

struct Identity {
  LAYERKIT_INLINE Vec operator()(Vec z) const { return z; }
  LAYERKIT_INLINE Vec backward(Vec, Vec gradient) const { return gradient; }
};

// ReLU, and leaky ReLU. The ways to write them differ in the derivative at zero.
struct LeakyRelu {
  float slope, slope_at_zero;

  // The mask makes 0 * ∞ zero.
  static LAYERKIT_INLINE Vec times(Vec value, float factor) {
    return Vec(IntVec(value * factor) & (splat(factor) != 0));
  }
  LAYERKIT_INLINE Vec operator()(Vec z) const { return z < 0 ? times(z, slope) : z; }
  LAYERKIT_INLINE Vec backward(Vec z, Vec gradient) const {
    return z > 0 ? gradient : z == 0 ? times(gradient, slope_at_zero) : times(gradient, slope);
  }
};

// z times a gate between 0 and 1.
struct Gated {
  enum Kind { kGelu, kGeluTanh, kSilu } kind;

  LAYERKIT_INLINE Vec operator()(Vec z) const { return z * gate(z); }
  LAYERKIT_INLINE Vec backward(Vec z, Vec gradient) const {
    const Vec open = gate(z);
    const Vec rise = kind == kGelu ? 0.39894228f * two_to_the(-0.5f * kLog2E * z * z)
                                   : open * (1 - open) * (linear() + 3 * cubic(z));
    return gradient * (open + z * rise);
  }

 private:
  static constexpr float kLog2E = 1.44269504f, kTanhScale = 1.59576912f;

  // The other gates are the sigmoid of z * (linear + cubic).
  float linear() const { return kind == kSilu ? 1 : kTanhScale; }
  LAYERKIT_INLINE Vec cubic(Vec z) const {
    return kind == kSilu ? Vec{} : 0.044715f * kTanhScale * z * z;
  }

  LAYERKIT_INLINE Vec gate(Vec z) const {
    if (kind != kGelu) return 1 / (1 + two_to_the(-kLog2E * z * (linear() + cubic(z))));
    // A fit to the logarithm of the normal distribution's tail, which puts GELU within 1e-7. It
    // goes on falling for ever.
    const Vec tail =
        two_to_the(polynomial(Vec(IntVec(z) & INT32_MAX),
                              {-7.35230471e-7f, 1.33228329e-5f, -6.01997465e-5f, -4.40228558e-4f,
                               7.44795938e-3f, -0.0527450606f, -0.45913571f, -1.15111194f, -1}));
    return z < 0 ? tail : 1 - tail;
  }
};

class Activation {
 public:
  Activation() = default;
  // From the option `name`, if the call has it, and for a leaky ReLU also `name`_slopes.
  Activation(const Options& options, const std::string& name) {
    if (!options.has(name)) return;
    const std::string_view text =
        options.choice(name, {"identity", "leaky_relu", "gelu", "gelu_tanh", "silu"});
    if (text == "leaky_relu") {
      family_ = kLeakyRelu;
      leaky_relu_ = {options.real(name + "_slopes", 0), options.real(name + "_slopes", 1)};
    } else if (text != "identity") {
      family_ = kGated;
      gated_ = {text == "gelu" ? Gated::kGelu : text == "silu" ? Gated::kSilu : Gated::kGeluTanh};
    }
  }

  static OptionNames options(const std::string& name) { return {name, name + "_slopes"}; }

  bool is_identity() const { return family_ == kIdentity; }

  // Calls body(Identity, LeakyRelu or Gated), so that its loops hold one of them only.
  template <typename Body>
  LAYERKIT_INLINE void visit(const Body& body) const {
    family_ == kIdentity    ? body(Identity{})
    : family_ == kLeakyRelu ? body(leaky_relu_)
                            : body(gated_);
  }

 private:
  enum { kIdentity, kLeakyRelu, kGated } family_ = kIdentity;
  LeakyRelu leaky_relu_{};
  Gated gated_{};
};

}  // namespace layerkit
