// The last step of batch norm's gradient: dx = dy * gain + (x - mean) * slope + offset.
//
// It is bound by memory. Each task streams through whole rows, beside coefficients that are
// repeated until they fill whole vectors.
#include <numeric>

#include "simd.h"

namespace layerkit {
namespace {

constexpr Index kTaskFloats = 1 << 16, kFetchAhead = 512;

struct Coefficients {
  Vec mean, gain, slope, offset;
};

// dy, x, mean, gain, slope, offset -> dx
void norm_input_gradient(const Call& call) {
  const Index columns = call.inputs[0].shape[1], size = call.inputs[0].size();
  const Index period = std::lcm(columns, kLanes),
              vectors = std::min(period, round_up(size, kLanes)) / kLanes;
  std::vector<Coefficients> table(vectors);
  for (Index at = 0; at < vectors * kLanes; ++at) {
    const auto of = [&](size_t input) { return call.inputs[input].as()[at % columns]; };
    Coefficients& entry = table[at / kLanes];
    entry.mean[at % kLanes] = of(2);
    entry.gain[at % kLanes] = of(3);
    entry.slope[at % kLanes] = of(4);
    entry.offset[at % kLanes] = of(5);
  }
  call.workers.parallel_for(ceil_div(size, kTaskFloats), [&](Index task, Index) {
    const float *dy = call.inputs[0].as(), *x = call.inputs[1].as();
    float* dx = call.results[0].as();
    const Index first = task * kTaskFloats, end = std::min(first + kTaskFloats, size);
    Index vector = first % period / kLanes;
    for (Index at = first; at < end; at += kLanes) {
      const Coefficients& c = table[vector];
      if (++vector == vectors) vector = 0;
      prefetch(dy + at, kFetchAhead);
      prefetch(x + at, kFetchAhead);
      const Vec through_statistics = (load(x + at, end - at) - c.mean) * c.slope + c.offset;
      store(dx + at, load(dy + at, end - at) * c.gain + through_statistics, end - at);
    }
  });
}

LAYERKIT_KERNEL(norm_input_gradient);

}  // namespace
}  // namespace layerkit
