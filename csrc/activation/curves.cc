// The formula and the slope of each activation other than a ReLU. At a kink, a clip has slope zero.
#include "activation/activation.h"
#include "exponential.h"

namespace layerkit {
namespace {

struct Gelu {
  // A fit to the logarithm of the normal distribution's tail, which puts GELU within 1e-7. It goes
  // on falling for ever.
  template <typename V>
  static LAYERKIT_INLINE V gate(const V& z) {
    const V size = each([](Vec v) { return Vec(IntVec(v) & INT32_MAX); }, z);
    const V tail = exp<false>(polynomial(size, -5.09622928e-07f, 9.23468406e-06f, -4.17272846e-05f,
                                         -0.000305143184f, 0.00516253205f, -0.03656009f,
                                         -0.318248623f, -0.797889996f, -0.693147181f));
    return each([](Vec v, Vec t) { return IntVec(v) < 0 ? t : 1 - t; }, z, tail);
  }
  template <typename V>
  static LAYERKIT_INLINE V value(const V& z) {
    return z * gate(z);
  }
  template <typename V>
  static LAYERKIT_INLINE V slope(const V& z) {
    return gate(z) + z * 0.39894228f * exp<false>(z * z * -0.5f);
  }
};

// z times the sigmoid of z * (linear + cubic * z²): SiLU, and GELU by tanh.
template <bool kIsGelu>
struct Swish {
  static constexpr float kLinear = kIsGelu ? 1.59576912f : 1, kCubic = 0.044715f * kLinear;

  template <typename V>
  static LAYERKIT_INLINE V gate(const V& z) {
    if constexpr (kIsGelu) return sigmoid(z * (z * z * kCubic + kLinear));
    return sigmoid(z);
  }
  template <typename V>
  static LAYERKIT_INLINE V value(const V& z) {
    return z * gate(z);
  }
  template <typename V>
  static LAYERKIT_INLINE V slope(const V& z) {
    const V open = gate(z), rise = open * (1.f - open);
    if constexpr (kIsGelu) return open + z * rise * (z * z * (3 * kCubic) + kLinear);
    return open + z * rise;
  }
};

struct Elu {
  template <typename V>
  static LAYERKIT_INLINE V value(const V& z) {
    return each([](Vec v, Vec low) { return v > 0 ? v : low; }, z, exp_minus_one(z));
  }
  template <typename V>
  static LAYERKIT_INLINE V slope(const V& z) {
    return exp<false>(each([](Vec v) { return smaller(Vec{}, v); }, z));
  }
};

struct Relu6 {
  template <typename V>
  static LAYERKIT_INLINE V value(const V& z) {
    return each([](Vec v) { return smaller(splat(6), larger(Vec{}, v)); }, z);
  }
  template <typename V>
  static LAYERKIT_INLINE V slope(const V& z) {
    return each([](Vec v) { return ((v > 0) & (v < 6)) ? splat(1) : Vec{}; }, z);
  }
};

struct HardSwish {
  template <typename V>
  static LAYERKIT_INLINE V value(const V& z) {
    return z * (Relu6::value(z + 3.f) * (1.f / 6));
  }
  template <typename V>
  static LAYERKIT_INLINE V slope(const V& z) {
    return (Relu6::value(z + 3.f) + z * Relu6::slope(z + 3.f)) * (1.f / 6);
  }
};

template <typename Body>
LAYERKIT_INLINE void visit_curve(Activation::Kind kind, const Body& body) {
  using Kind = Activation::Kind;
  if (kind == Kind::kGelu) body(Gelu{});
  if (kind == Kind::kGeluTanh) body(Swish<true>{});
  if (kind == Kind::kSilu) body(Swish<false>{});
  if (kind == Kind::kElu) body(Elu{});
  if (kind == Kind::kRelu6) body(Relu6{});
  if (kind == Kind::kHardSwish) body(HardSwish{});
}

}  // namespace

Activation::Activation(const Options& options, const std::string& name) {
  if (!options.has(name)) return;
  // In the order of `Kind`.
  const std::initializer_list<std::string_view> names = {
      "identity", "leaky_relu", "gelu", "gelu_tanh", "silu", "elu", "relu6", "hard_swish"};
  kind_ = Kind(std::find(names.begin(), names.end(), options.choice(name, names)) - names.begin());
  if (kind_ == Kind::kLeakyRelu) {
    leaky_relu_ = {options.real(name + "_slopes", 0), options.real(name + "_slopes", 1)};
  }
}

void Activation::apply_curve(float* z, Index count) const {
  visit_curve(kind_, [=](auto curve) {
    for_each_group(count, [=](Index at, auto load)
                              LAYERKIT_INLINE_LAMBDA { store(z + at, curve.value(load(z + at))); });
  });
}

void Activation::backward_through_curve(const float* z, float* gradient, Index count) const {
  visit_curve(kind_, [=](auto curve) {
    for_each_group(count, [=](Index at, auto load) LAYERKIT_INLINE_LAMBDA {
      const auto slope = curve.slope(load(z + at));
      // A clip passes nothing on, not even an infinite gradient.
      const auto through = [](Vec s, Vec g) {
        return std::is_same_v<decltype(curve), Relu6> ? (s != 0 ? g : Vec{}) : s * g;
      };
      store(gradient + at, each(through, slope, load(gradient + at)));
    });
  });
}

}  // namespace layerkit
