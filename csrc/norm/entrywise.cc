// The steps of a norm that map each entry on its own, with coefficients for its sample and column.
//
// They are bound by memory. Each task streams through whole rows, beside its sample's coefficients.
#include "activation/activation.h"
#include "elements.h"
#include "geometry.h"
#include "norm/folding.h"
#include "scratch.h"

namespace layerkit {
namespace {

constexpr Index kTaskFloats = 1 << 16, kLeastRowFloats = 256, kCurveFloats = 512;

// The first kArrays inputs are (samples, rows, columns), and kCoefficients more are (samples,
// columns). Each vector of the result is formula(the arrays' vectors, the coefficients' vectors).
// If `activation` is a curve, that is then applied to it, or with two arrays the curve's slope.
template <int kArrays, int kCoefficients, typename Formula>
void map_entries(const Call& call, const Formula formula, const Activation activation = {}) {
  const auto& shape = call.inputs[0].shape;
  const Index samples = shape[0], columns = shape[2], size = shape[1] * columns;
  // Rows of a few vectors would spend their time starting the inner loop.
  const Index least = folded_width(columns, size);
  const Index width =
      least * std::clamp<Index>(std::min(kLeastRowFloats, size) / least, 1, kLeastRowFloats);
  const Index part_size = round_up(kTaskFloats, width), parts = ceil_div(size, part_size);
  // Small samples go several to a task.
  const Index tasks = ceil_div(samples * parts, std::max<Index>(kTaskFloats / size, 1));
  const Scratch tables(width > columns ? kCoefficients * width : 0, call.workers.count(tasks));

  const auto run_part = [&](Index sample, Index part, float* table) {
    const bool streams = is_worth_streaming(call.results[0]) && width % kLanes == 0;
    const Elements result(call.results[0]);
    Elements arrays[kArrays];
    for (int which = 0; which < kArrays; ++which) arrays[which] = Elements(call.inputs[which]);
    const float* coefficients[kCoefficients];
    for (int which = 0; which < kCoefficients; ++which) {
      coefficients[which] = call.inputs[kArrays + which].as() + sample * columns;
      if (width == columns) continue;
      fold(coefficients[which], columns, table + which * width, width);
      coefficients[which] = table + which * width;
    }
    const Index first = sample * size + part * part_size;
    const Index end = std::min(first + part_size, (sample + 1) * size);
    const auto write = [&](Index at, Vec value, Index lanes) LAYERKIT_INLINE_LAMBDA {
      streams ? result.stream(at, value, lanes) : result.store(at, value, lanes);
    };
    // Calls body(column, the formula's value, z) along a part of a row.
    const auto map = [&](Index row, Range own, const auto& body) LAYERKIT_INLINE_LAMBDA {
      for (Index column = own.first; column < own.end; column += kLanes) {
        const Index at = row + column, lanes = own.end - column;
        Vec entries[kArrays], factors[kCoefficients];
        unrolled<kArrays>([&](auto n) LAYERKIT_INLINE_LAMBDA {
          arrays[n].prefetch(at + kFetchAhead);
          entries[n] = arrays[n].load(at, lanes);
        });
        unrolled<kCoefficients>([&](auto n) LAYERKIT_INLINE_LAMBDA {
          factors[n] = load(coefficients[n] + column, lanes);
        });
        body(column, formula(entries, factors),
             (entries[kArrays - 1] - factors[0]) * factors[1] + factors[2]);
      }
    };
    for (Index row = first; row < end; row += width) {
      const Index length = std::min(width, end - row);
      if (!activation.is_curve()) {
        map(row, {0, length}, [&](Index column, Vec value, Vec) LAYERKIT_INLINE_LAMBDA {
          write(row + column, value, length - column);
        });
        continue;
      }
      for (Index start = 0; start < length; start += kCurveFloats) {
        alignas(kCacheLineBytes) float values[kCurveFloats], zs[kCurveFloats];
        const Index count = std::min(kCurveFloats, length - start);
        map(row, {start, start + count},
            [&](Index column, Vec value, Vec z) LAYERKIT_INLINE_LAMBDA {
              store(values + column - start, value);
              if (kArrays > 1) store(zs + column - start, z);
            });
        kArrays > 1 ? activation.backward_through_curve(zs, values, round_up(count, kLanes))
                    : activation.apply_curve(values, round_up(count, kLanes));
        for (Index at = 0; at < count; at += kLanes) {
          write(row + start + at, load(values + at), count - at);
        }
      }
    }
    finish_streaming();
  };
  call.workers.parallel_for(tasks, [&](Index task, Index worker) {
    const Range own = part_of(samples * parts, tasks, task);
    for (Index index = own.first; index < own.end; ++index) {
      run_part(index / parts, index % parts, tables.part(worker));
    }
  });
}

// dy, x; mean, gain, slope, offset -> dy * gain + (x - mean) * slope + offset
void norm_input_gradient(const Call& call) {
  map_entries<2, 4>(call, [](const Vec* in, const Vec* c) LAYERKIT_INLINE_LAMBDA {
    return in[0] * c[1] + ((in[1] - c[0]) * c[2] + c[3]);
  });
}

// x; centre, gain, shift -> activation(z), with z = (x - centre) * gain + shift
void activate(const Call& call) {
  const Activation given(call.options, "activation");
  given.visit([&](const auto activation) {
    map_entries<1, 3>(
        call,
        [=](const Vec* in, const Vec* c)
            LAYERKIT_INLINE_LAMBDA { return activation((in[0] - c[0]) * c[1] + c[2]); },
        given);
  });
}

// dy, x; centre, gain, shift -> dy * activation'(z)
void through_activation(const Call& call) {
  const Activation given(call.options, "activation");
  given.visit([&](const auto activation) {
    map_entries<2, 3>(
        call,
        [=](const Vec* in, const Vec* c) LAYERKIT_INLINE_LAMBDA {
          return activation.backward((in[1] - c[0]) * c[1] + c[2], in[0]);
        },
        given);
  });
}

// Small arrays of floats -> the same
void copies(const Call& call) {
  for (size_t index = 0; index < call.results.size(); ++index) {
    std::copy_n(call.inputs[index].as(), call.results[index].size(), call.results[index].as());
  }
}

LAYERKIT_KERNEL(copies, {});
LAYERKIT_KERNEL(norm_input_gradient, {});
LAYERKIT_KERNEL(activate, Activation::options("activation"));
LAYERKIT_KERNEL(through_activation, Activation::options("activation"));

}  // namespace
}  // namespace layerkit
