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

inline OptionNames geometry_options() { return {"window", "strides", "dilation", "low_padding"}; }

// From the options of Python's `Geometry`, and the (N, D, H, W, C) on each side of the window.
inline Geometry read_geometry(const Options& options, const std::vector<Index>& input,
                              const std::vector<Index>& output) {
  Geometry geometry;
  for (size_t axis = 0; axis < 3; ++axis) {
    geometry[axis] = {input[axis + 1],
                      output[axis + 1],
                      options.integer("window", axis),
                      options.integer("strides", axis),
                      options.integer("dilation", axis),
                      options.integer("low_padding", axis)};
  }
  return geometry;
}

}  // namespace layerkit
