// The formula and the slope of each activation other than a ReLU. At a kink, a clip has slope zero.
#include "activation/activation.h"
#include "exponential.h"

namespace layerkit {
namespace {

struct Gelu {
  // At this size the tail is zero.
  template <typename V>
  static LAYERKIT_INLINE V size_of(const V& z) {
    return each([](Vec v) { return smaller(splat(10.583f), Vec(IntVec(v) & INT32_MAX)); }, z);
  }
  // A fit to the binary logarithm of the normal distribution's tail, which puts GELU within 1e-7.
  template <typename V>
  static LAYERKIT_INLINE V logarithm_of_tail(const V& z) {
    return polynomial(size_of(z), -1.7290937e-06f, 2.69070762e-05f, -0.000131049244f,
                      -0.000258815549f, 0.00720572191f, -0.052581129f, -0.459185347f, -1.15110717f,
                      -1);
  }
  template <typename V>
  static LAYERKIT_INLINE V gate(const V& z, const V& tail) {
    return each([](Vec v, Vec low) { return IntVec(v) < 0 ? low : 1 - low; }, z, tail);
  }
  template <typename V>
  static LAYERKIT_INLINE V value(const V& z, const V& logarithm) {
    return z * gate(z, exponential(logarithm, 1).value());
  }
  template <typename V>
  static LAYERKIT_INLINE V slope(const V& z, const V& logarithm) {
    // A fit to the density over the tail, which spares a second exponential.
    const V hazard =
        polynomial(size_of(z), 1.33083034e-05f, -0.000167542011f, 0.000686994108f, 0.000629603349f,
                   -0.0197187634f, 0.10921412f, 0.636592171f, 0.797885151f);
    const V tail = exponential(logarithm, 1).value();
    return gate(z, tail) + z * (tail * hazard);
  }
};

// z times the sigmoid of z * (linear + cubic * z²): SiLU, and GELU by tanh.
template <bool kIsGelu>
struct Swish {
  static constexpr float kLinear = kIsGelu ? 1.59576912f : 1, kCubic = 0.044715f * kLinear;

  template <typename V>
  static LAYERKIT_INLINE V logit(const V& z) {
    if constexpr (kIsGelu) return z * (z * z * kCubic + kLinear);
    return z;
  }
  template <typename V>
  static LAYERKIT_INLINE V value(const V& z) {
    return z / sigmoid_divisor(logit(z));
  }
  template <typename V>
  static LAYERKIT_INLINE V slope(const V& z) {
    const V open = 1.f / sigmoid_divisor(logit(z)), rise = open * (1.f - open);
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

// Calls body(curve, offset, load, formula(curve, z, ...)) for each group of vectors. GELU takes two
// loops, since the CPU overlaps the turns of a short loop better than those of a long one.
template <typename Formula, typename Body>
LAYERKIT_INLINE void map_curve(Activation::Kind kind, const float* z, Index count,
                               const Formula formula, const Body body) {
  const auto map = [=](auto curve) {
    for_each_group(count, [=](Index at, auto load) LAYERKIT_INLINE_LAMBDA {
      body(curve, at, load, formula(curve, load(z + at)));
    });
  };
  using Kind = Activation::Kind;
  if (kind == Kind::kGeluTanh) map(Swish<true>{});
  if (kind == Kind::kSilu) map(Swish<false>{});
  if (kind == Kind::kElu) map(Elu{});
  if (kind == Kind::kRelu6) map(Relu6{});
  if (kind == Kind::kHardSwish) map(HardSwish{});
  constexpr Index kRun = 512;
  for (Index first = 0; kind == Kind::kGelu && first < count; first += kRun) {
    alignas(kCacheLineBytes) float logarithms[kRun];
    const Index size = std::min(kRun, count - first);
    for_each_group(size, [&](Index at, auto load) LAYERKIT_INLINE_LAMBDA {
      store(logarithms + at, Gelu::logarithm_of_tail(load(z + first + at)));
    });
    for_each_group(size, [&](Index at, auto load) LAYERKIT_INLINE_LAMBDA {
      body(Gelu{}, first + at, load, formula(Gelu{}, load(z + first + at), load(logarithms + at)));
    });
  }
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
  map_curve(
      kind_, z, count,
      [](auto curve, const auto&... given) LAYERKIT_INLINE_LAMBDA { return curve.value(given...); },
      [=](auto, Index at, auto, const auto& value)
          LAYERKIT_INLINE_LAMBDA { store(z + at, value); });
}

void Activation::backward_through_curve(const float* z, float* gradient, Index count) const {
  map_curve(
      kind_, z, count,
      [](auto curve, const auto&... given) LAYERKIT_INLINE_LAMBDA { return curve.slope(given...); },
      [=](auto curve, Index at, auto load, const auto& slope) LAYERKIT_INLINE_LAMBDA {
        // A clip passes nothing on, not even an infinite gradient.
        const auto through = [](Vec s, Vec g) {
          return std::is_same_v<decltype(curve), Relu6> ? (s != 0 ? g : Vec{}) : s * g;
        };
        store(gradient + at, each(through, slope, load(gradient + at)));
      });
}

}  // namespace layerkit
