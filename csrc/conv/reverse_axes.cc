// Turns (A, B, C) into (C, B, A): a kernel in PyTorch's layout into layerkit's, and back.
//
// XLA takes longer over that than a wide layer does over its convolution. The longer of A and C is
// called the width. On one side it is the last axis, and each row has one place j along the other
// two. On the other side j is last. Squares of j by width are transposed in registers.
#include "elements.h"
#include "geometry.h"

namespace layerkit::conv {
namespace {

// Each task reads and writes runs of half a page.
constexpr Index kTaskWidth = 512, kTaskPlaces = 512;

// Transposes the first `sources` vectors of `from`, and stores the first `targets`.
template <typename Source, typename Target>
LAYERKIT_INLINE void move_square(Elements from, const Source& source, Index sources, Elements to,
                                 const Target& target, Index targets, bool streams) {
  std::array<Vec, kLanes> square;
  if (from.floats() && sources >= kLanes && targets >= kLanes) {
    unrolled<kLanes>([&](auto n) { square[n] = load(from.floats() + source(n)); });
    square = transposed(square);
    unrolled<kLanes>([&](auto n) {
      float* at = to.floats() + target(n);
      streams ? stream_to(at, square[n], kLanes) : store(at, square[n]);
    });
    return;
  }
  for (Index n = 0; n < kLanes; ++n)
    square[n] = n < sources ? from.load(source(n), targets) : Vec{};
  square = transposed(square);
  for (Index n = 0; n < std::min(targets, kLanes); ++n) to.store(target(n), square[n], sources);
}

void reverse_axes(const Call& call) {
  const auto& shape = call.inputs[0].shape;
  const bool to_rows = shape[0] >= shape[2];
  const Index width = std::max(shape[0], shape[2]), taps = std::min(shape[0], shape[2]);
  const Index places = shape[1] * taps, strips = ceil_div(places, kTaskPlaces);
  const bool streams = is_worth_streaming(call.results[0]) && kLanes == kLineFloats;
  call.workers.parallel_for(ceil_div(width, kTaskWidth) * strips, [&](Index task, Index) {
    const Elements from(call.inputs[0]), to(call.results[0]);
    const Index first_column = task / strips * kTaskWidth, first = task % strips * kTaskPlaces;
    const Index end_column = std::min(first_column + kTaskWidth, width);
    const Index count = std::min(kTaskPlaces, places - first);
    Index rows[kTaskPlaces];
    for (Index j = 0, middle = first / taps, tap = first % taps; j < count; ++j) {
      rows[j] = (tap * shape[1] + middle) * width;
      if (++tap == taps) tap = 0, ++middle;
    }
    for (Index j = 0; j < count; j += kLanes) {
      for (Index column = first_column; column < end_column; column += kLanes) {
        const auto in_row = [&](Index n) { return rows[j + n] + column; };
        const auto in_column = [&](Index n) { return (column + n) * places + first + j; };
        const Index next_rows = std::min(kLanes, count - j - kLanes);
        if (to_rows) {
          for (Index n = 0; n < kLanes; ++n) from.prefetch(in_column(n) + 2 * kLineFloats);
          for (Index n = 0; !streams && n < next_rows; ++n) to.prefetch(in_row(kLanes + n));
        } else {
          for (Index n = 0; n < next_rows; ++n) from.prefetch(in_row(kLanes + n));
        }
        to_rows ? move_square(from, in_column, width - column, to, in_row, count - j, streams)
                : move_square(from, in_row, count - j, to, in_column, width - column, streams);
      }
    }
    finish_streaming();
  });
}

LAYERKIT_KERNEL(reverse_axes, {});

}  // namespace
}  // namespace layerkit::conv
