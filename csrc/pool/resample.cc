// Resizing, adaptive averaging and their gradients: a weighted sum of a few taps along each axis.
//
// It is bound by memory, so all three axes take one pass. For each row of outputs, the input rows
// that its taps in depth and height name are summed into one, in the first-level cache. The taps
// along the width then read that row.
#include "elements.h"
#include "geometry.h"
#include "scratch.h"

namespace layerkit {
namespace {

// For each output, `count` indices and weights. An index past the axis marks the end of a list.
struct Taps {
  Taps(const Call& call, size_t axis)
      : indices(call.inputs[1 + 2 * axis].as<int32_t>()),
        weights(call.inputs[2 + 2 * axis].as()),
        count(call.inputs[1 + 2 * axis].shape[1]),
        size(call.inputs[0].shape[1 + axis]) {}

  template <typename Body>
  LAYERKIT_INLINE void for_each(Index output, const Body& body) const {
    for (Index at = output * count; at < (output + 1) * count && indices[at] < size; ++at) {
      body(indices[at], weights[at]);
    }
  }

  const int32_t* indices;
  const float* weights;
  Index count, size;
};

struct Term {
  Index offset;
  float weight;
};

// The sum starts from -0, which alone leaves every number as it is, so that one tap is a copy.
LAYERKIT_INLINE Vec weighted_sum(Elements from, const Term* terms, Index count, Index at,
                                 Index lanes) {
  Vec sum = splat(-0.0f);
  for (Index n = 0; n < count; ++n) sum += terms[n].weight * from.load(terms[n].offset + at, lanes);
  return sum;
}

// x; then the indices and the weights, (outputs, taps) each, of depth, height and width -> y
void resample(const Call& call) {
  constexpr Index kTaskFloats = 1 << 15;
  const Tensor &x = call.inputs[0], &y = call.results[0];
  const Taps depth(call, 0), height(call, 1), width(call, 2);
  const Index channels = x.shape[4], x_row = x.shape[3] * channels, y_row = y.shape[3] * channels;
  const Index rows = y.size() / y_row, row_taps = depth.count * height.count;
  const Index tasks = std::min(rows, ceil_div(rows * (row_taps * x_row + y_row), kTaskFloats));
  const Scratch<> summed(x_row + 2 * kLanes, call.workers.count(tasks));
  const Scratch<Term> lists(std::max(row_taps, width.count), call.workers.count(tasks));
  const bool streams = is_worth_streaming(y) && channels % kLineFloats == 0;
  call.workers.parallel_for(tasks, [&](Index task, Index worker) {
    const Elements from(x), to(y);
    float* sums = summed.part(worker);
    Term* terms = lists.part(worker);
    const Range own = part_of(rows, tasks, task);
    for (Index row = own.first; row < own.end; ++row) {
      const Index plane = row / y.shape[2], sample = plane / y.shape[1];
      Index count = 0;
      depth.for_each(plane % y.shape[1], [&](Index d, float first) {
        height.for_each(row % y.shape[2], [&](Index h, float second) {
          terms[count++] = {((sample * depth.size + d) * height.size + h) * x_row, first * second};
        });
      });
      for (Index at = 0; at < x_row; at += kLanes) {
        store(sums + at, weighted_sum(from, terms, count, at, x_row - at));
      }
      for (Index column = 0; column < y.shape[3]; ++column) {
        count = 0;
        width.for_each(column,
                       [&](Index w, float weight) { terms[count++] = {w * channels, weight}; });
        for (Index at = 0, first = row * y_row + column * channels; at < channels; at += kLanes) {
          const Vec sum = weighted_sum(Elements(sums), terms, count, at, kLanes);
          streams ? to.stream(first + at, sum) : to.store(first + at, sum, channels - at);
        }
      }
    }
    finish_streaming();
  });
}

LAYERKIT_KERNEL(resample, {});

}  // namespace
}  // namespace layerkit
