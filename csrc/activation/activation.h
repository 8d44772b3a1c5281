// The activations that a kernel can apply on its way. Mirrors _graph/layers/activation.py.
//
// Each maps zero to zero, so padding and the lanes of a vector that hold no channel stay zero. A
// ReLU is computed in the loop that moves the data. The others, the curves, get a pass of their own
// over floats in the first-level cache (curves.cc).
#pragma once

#include "simd.h"

namespace layerkit {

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

// No activation, ReLU and ReLU6, where no gradient is wanted.
struct Clamp {
  float low, high;

  LAYERKIT_INLINE Vec operator()(Vec z) const {
    return smaller(splat(high), larger(splat(low), z));
  }
};

class Activation {
 public:
  enum class Kind { kIdentity, kLeakyRelu, kGelu, kGeluTanh, kSilu, kElu, kRelu6, kHardSwish };

  Activation() = default;
  // From the option `name`, if the call has it, and for a leaky ReLU also `name`_slopes.
  Activation(const Options& options, const std::string& name);

  static OptionNames options(const std::string& name) { return {name, name + "_slopes"}; }

  bool is_identity() const { return kind_ == Kind::kIdentity; }
  bool is_curve() const { return kind_ > Kind::kLeakyRelu; }

  // Calls body(LeakyRelu), or for all others body(Identity), so that its loops hold one of them.
  template <typename Body>
  LAYERKIT_INLINE void visit(const Body& body) const {
    kind_ == Kind::kLeakyRelu ? body(leaky_relu_) : body(Identity{});
  }

  // Likewise for the values alone, with a Clamp in place of Identity. That covers ReLU6 too.
  template <typename Body>
  LAYERKIT_INLINE void visit_values(const Body& body) const {
    constexpr float kNone = __builtin_inff();
    if (kind_ == Kind::kLeakyRelu && leaky_relu_.slope != 0) return body(leaky_relu_);
    const bool is_relu6 = kind_ == Kind::kRelu6;
    body(Clamp{is_relu6 || kind_ == Kind::kLeakyRelu ? 0 : -kNone, is_relu6 ? 6 : kNone});
  }
  bool values_need_curve() const { return is_curve() && kind_ != Kind::kRelu6; }

  // These work in place, on so many floats in whole vectors.
  void apply_curve(float* z, Index count) const;
  void backward_through_curve(const float* z, float* gradient, Index count) const;

 private:
  Kind kind_ = Kind::kIdentity;
  LeakyRelu leaky_relu_{};
};

}  // namespace layerkit
