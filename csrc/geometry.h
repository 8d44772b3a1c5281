// Where a window falls as it slides over a volume. Mirrors layerkit/conv3d/geometry.py.
#pragma once

#include <array>

#include "kernel.h"

namespace layerkit {

// The integers from `first` up to, but without, `end`.
struct Range {
  Index first, end;

  Index size() const { return end - first; }
};

// Part `index` of `total` items that are cut into `parts` nearly equal parts.
inline Range part_of(Index total, Index parts, Index index) {
  return {total * index / parts, total * (index + 1) / parts};
}

// The i in [0, count) for which origin + i * step lies in [0, size).
inline Range inside(Index origin, Index step, Index count, Index size) {
  if (origin >= 0 && origin + (count - 1) * step < size) return {0, count};
  const Index first = origin >= 0 ? 0 : std::min(ceil_div(-origin, step), count);
  const Index end = origin >= size ? 0 : std::min(ceil_div(size - origin, step), count);
  return {first, std::max(first, end)};
}

// Tap t of output o reads input o * stride + t * dilation - low.
struct WindowAxis {
  Index size, output_size, window, stride, dilation, low;

  Index input(Index output, Index tap) const { return output * stride + tap * dilation - low; }
};

// Depth, height and width.
using Geometry = std::array<WindowAxis, 3>;

constexpr size_t kGeometryOptions = 12;

// From the leading options of a call, and its (N, D, H, W, C) tensors on each side of the window.
inline Geometry read_geometry(const Call& call, const Tensor& input, const Tensor& output) {
  Geometry geometry;
  for (size_t axis = 0; axis < 3; ++axis) {
    const Index* option = &call.options[4 * axis];
    geometry[axis] = {
        input.shape[axis + 1], output.shape[axis + 1], option[0], option[1], option[2], option[3]};
  }
  return geometry;
}

}  // namespace layerkit
