// Layer norm and RMS norm, which normalise each row of a matrix on its own.
//
// A row is read from memory once, and its further passes find it in the first-level cache. The
// backward pass takes the statistics again, which is cheaper than a second array. Its sums over the
// rows are cut into slices by the shape alone, which Python adds up.
#include <cmath>

#include "geometry.h"
#include "scratch.h"
#include "simd.h"

namespace layerkit {
namespace {

constexpr Index kRowTaskFloats = 1 << 14;

// Calls body(column, lanes) for each vector of a row.
template <typename Body>
LAYERKIT_INLINE void along_row(Index columns, const Body& body) {
  Index at = 0;
  for (; at + kLanes <= columns; at += kLanes) body(at, kLanes);
  if (at < columns) body(at, columns - at);
}

// The mean of term(column, lanes) along a row, in four sums that do not wait for each other.
template <typename Term>
LAYERKIT_INLINE float row_mean(Index columns, const Term& term) {
  Vec sums[4] = {};
  Index at = 0;
  for (; at + 4 * kLanes <= columns; at += 4 * kLanes) {
    unrolled<4>([&](auto n) LAYERKIT_INLINE_LAMBDA { sums[n] += term(at + n * kLanes, kLanes); });
  }
  for (; at + kLanes <= columns; at += kLanes) sums[0] += term(at, kLanes);
  if (at < columns)
    sums[1] += lane_numbers() < int32_t(columns - at) ? term(at, columns - at) : Vec{};
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])) / columns;
}

struct RowNorm {
  explicit RowNorm(const Call& call)
      : columns(call.inputs[0].shape.back()),
        rows(call.inputs[0].size() / columns),
        epsilon(call.options.real("epsilon")),
        centres(call.options.flag("centres")) {}

  // The mean and the reciprocal deviation. Measured from the first entry, a flat row is exact.
  LAYERKIT_INLINE std::pair<float, float> statistics(const float* x) const {
    const float first = x[0];
    const float mean = !centres ? 0 : first + row_mean(columns, [=](Index at, Index lanes) {
                                        return load(x + at, lanes) - first;
                                      });
    const float variance = row_mean(columns, [=](Index at, Index lanes) {
      const Vec deviation = load(x + at, lanes) - mean;
      return deviation * deviation;
    });
    return {mean, 1 / std::sqrt(variance + epsilon)};
  }

  Index columns, rows;
  float epsilon;
  bool centres;
};

// x, scale, bias -> y
void row_norm(const Call& call) {
  const RowNorm norm(call);
  const Index columns = norm.columns;
  const Index tasks = ceil_div(norm.rows, ceil_div(kRowTaskFloats, columns));
  call.workers.parallel_for(tasks, [&](Index task, Index) {
    const float *scale = call.inputs[1].as(), *bias = call.inputs[2].as();
    const Range own = part_of(norm.rows, tasks, task);
    const float* x = call.inputs[0].as() + own.first * columns;
    float* y = call.results[0].as() + own.first * columns;
    for (Index left = own.size(); left > 0; --left, x += columns, y += columns) {
      const std::pair<float, float> found = norm.statistics(x);
      along_row(columns, [&](Index at, Index lanes) LAYERKIT_INLINE_LAMBDA {
        const Vec unit = (load(x + at, lanes) - found.first) * found.second;
        store(y + at, unit * load(scale + at, lanes) + load(bias + at, lanes), lanes);
      });
    }
  });
}

// x, scale, dy -> dx, and for each slice dscale and dbias
void row_norm_backward(const Call& call) {
  const RowNorm norm(call);
  const Index columns = norm.columns, slices = call.results[1].shape[0];
  const Scratch<> totals(2 * round_up(columns, kLanes), call.workers.count(slices));
  call.workers.parallel_for(slices, [&](Index slice, Index worker) {
    const float* const scale = call.inputs[1].as();
    float *const d_scale = totals.part(worker), *const d_bias = d_scale + round_up(columns, kLanes);
    zero_vectors(d_scale, 2 * round_up(columns, kLanes));
    const Range own = part_of(norm.rows, slices, slice);
    for (Index first = own.first * columns; first < own.end * columns; first += columns) {
      const float *x = call.inputs[0].as() + first, *dy = call.inputs[2].as() + first;
      float* const dx = call.results[0].as() + first;
      const std::pair<float, float> found = norm.statistics(x);
      const auto unit = [&](Index at, Index lanes) LAYERKIT_INLINE_LAMBDA {
        return (load(x + at, lanes) - found.first) * found.second;
      };
      const auto d_unit = [&](Index at, Index lanes) LAYERKIT_INLINE_LAMBDA {
        return load(dy + at, lanes) * load(scale + at, lanes);
      };
      const float mean = norm.centres ? row_mean(columns, d_unit) : 0;
      const float slope = row_mean(columns, [&](Index at, Index lanes) LAYERKIT_INLINE_LAMBDA {
        return d_unit(at, lanes) * unit(at, lanes);
      });
      along_row(columns, [&](Index at, Index lanes) LAYERKIT_INLINE_LAMBDA {
        const Vec u = unit(at, lanes), gradient = load(dy + at, lanes);
        store(dx + at, (d_unit(at, lanes) - mean - u * slope) * found.second, lanes);
        store(d_scale + at, load(d_scale + at) + gradient * u);
        store(d_bias + at, load(d_bias + at) + gradient);
      });
    }
    std::copy_n(d_scale, columns, call.results[1].as() + slice * columns);
    std::copy_n(d_bias, columns, call.results[2].as() + slice * columns);
  });
}

LAYERKIT_KERNEL(row_norm, {"epsilon", "centres"});
LAYERKIT_KERNEL(row_norm_backward, {"epsilon", "centres"});

}  // namespace
}  // namespace layerkit
