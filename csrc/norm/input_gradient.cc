// The last step of a norm's gradient: dx = dy * gain + (x - mean) * slope + offset.
//
// It is bound by memory. Each task streams through whole rows, beside its sample's coefficients.
#include "geometry.h"
#include "norm/folding.h"
#include "scratch.h"

namespace layerkit {
namespace {

constexpr Index kTaskFloats = 1 << 16;
// With its two inputs, a result of 8 MiB would not stay in the last cache anyway.
constexpr Index kLeastStreamedFloats = 1 << 21;
enum Coefficient { kMean, kGain, kSlope, kOffset, kCoefficients };

// dy, x: (samples, rows, columns); mean, gain, slope, offset: (samples, columns) -> dx
void norm_input_gradient(const Call& call) {
  const auto& shape = call.inputs[0].shape;
  const Index samples = shape[0], columns = shape[2], size = shape[1] * columns;
  const Index width = folded_width(columns, size);
  const Index part_size = round_up(kTaskFloats, width), parts = ceil_div(size, part_size);
  // Small samples go several to a task.
  const Index tasks = ceil_div(samples * parts, std::max<Index>(kTaskFloats / size, 1));
  const Scratch tables(width > columns ? kCoefficients * width : 0, call.workers.count(tasks));

  const bool streams = samples * size >= kLeastStreamedFloats && width % kLanes == 0;

  const auto run_part = [&](Index sample, Index part, float* table) {
    const float* coefficients[kCoefficients];
    for (Index which = 0; which < kCoefficients; ++which) {
      coefficients[which] = call.inputs[2 + which].as() + sample * columns;
      if (width == columns) continue;
      fold(coefficients[which], columns, table + which * width, width);
      coefficients[which] = table + which * width;
    }
    const float *dy = call.inputs[0].as(), *x = call.inputs[1].as();
    float* dx = call.results[0].as();
    const Index first = sample * size + part * part_size;
    const Index end = std::min(first + part_size, (sample + 1) * size);
    for (Index row = first; row < end; row += width) {
      const Index length = std::min(width, end - row);
      for (Index column = 0; column < length; column += kLanes) {
        const Index at = row + column, lanes = length - column;
        const auto of = [&](Coefficient which) {
          return load(coefficients[which] + column, lanes);
        };
        prefetch(dy + at, kFetchAhead);
        prefetch(x + at, kFetchAhead);
        const Vec through_statistics = (load(x + at, lanes) - of(kMean)) * of(kSlope) + of(kOffset);
        const Vec result = load(dy + at, lanes) * of(kGain) + through_statistics;
        streams ? stream_to(dx + at, result, lanes) : store(dx + at, result, lanes);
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

LAYERKIT_KERNEL(norm_input_gradient);

}  // namespace
}  // namespace layerkit
