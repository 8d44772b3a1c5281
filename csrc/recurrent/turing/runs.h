// Arithmetic on runs of floats of any length, a vector at a time.
#pragma once

#include "exponential.h"

namespace layerkit::recurrent {

constexpr float kLn2 = 0.693147181f;

LAYERKIT_INLINE Vec two_to_the(Vec x) { return exp(x * kLn2); }

// For finite x. It is NaN unless x is positive.
LAYERKIT_INLINE Vec log2(Vec x) {
  // x = 2ⁿ m, with m between √½ and √2, and ln m = 2 atanh((m - 1) / (m + 1)).
  constexpr int32_t kRootOfHalf = 0x3f3504f3, kFraction = (1 << 23) - 1;
  const IntVec shifted = (IntVec(x) & INT32_MAX) - kRootOfHalf;
  const Vec m = Vec((shifted & kFraction) + kRootOfHalf), t = (m - 1) / (m + 1);
  const Vec series = t * polynomial(t * t, 1.f / 9, 1.f / 7, 1.f / 5, 1.f / 3, 1);
  const Vec logarithm = __builtin_convertvector(shifted >> 23, Vec) + 2 / kLn2 * series;
  return x > 0 ? logarithm : splat(__builtin_nanf(""));
}

LAYERKIT_INLINE Vec inverse_root(Vec x) {
  for (Index lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return 1 / x;
}

LAYERKIT_INLINE void add_to(float* to, Vec addend, Index count) {
  store(to, load(to, count) + addend, count);
}

// Calls body(at, floats that are left) for each vector of a run. All but the last call are
// compiled for a whole vector, so that loops within them have no test for it.
template <typename Body>
LAYERKIT_INLINE void for_each_vector(Index count, const Body& body) {
  Index at = 0;
  for (; at + kLanes <= count; at += kLanes) body(at, kLanes);
  if (at < count) body(at, count - at);
}

// result = function(runs...), entry by entry. `result` may be one of the runs.
template <typename Function, typename... Runs>
LAYERKIT_INLINE void map(Index count, float* result, const Function& function, Runs... runs) {
  for (Index at = 0; at < count; at += kLanes) {
    store(result + at, function(load(runs + at, count - at)...), count - at);
  }
}

// The sum over all entries of the product of the runs.
template <typename... Runs>
LAYERKIT_INLINE float dot(Index count, Runs... runs) {
  Vec sum{};
  for (Index at = 0; at < count; at += kLanes) sum += (load(runs + at, count - at) * ...);
  return sum_lanes(sum);
}

// The largest entry, or zero if that is larger.
inline float largest(Index count, const float* run) {
  Vec most{};
  for (Index at = 0; at < count; at += kLanes) {
    const Vec values = load(run + at, count - at);
    most = values > most ? values : most;
  }
  // Each turn pairs every lane with one from the other half, as in `transposed`.
  constexpr auto kEveryLane = std::make_integer_sequence<int, kLanes>{};
  for (Index width = 1; width < kLanes; width *= 2) {
    const Vec low = interleaved<0>(most, most, kEveryLane),
              high = interleaved<kLanes / 2>(most, most, kEveryLane);
    most = low > high ? low : high;
  }
  return most[0];
}

// Divides by the sum, which turns exponentials into a softmax.
inline void normalize(Index count, float* run) {
  const float scale = 1 / dot(count, run);
  map(count, run, [&](Vec value) { return value * scale; }, run);
}

// Turns the gradient of a softmax into that of its logits.
inline void retreat_through_softmax(Index count, const float* softmax, float* gradient) {
  const float mean = dot(count, softmax, gradient);
  map(count, gradient, [&](Vec p, Vec d_p) { return p * (d_p - mean); }, softmax, gradient);
}

}  // namespace layerkit::recurrent
