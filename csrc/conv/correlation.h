// The one form that every convolution is reduced to: shapes and pitches, and no data.
//
// A convolution has one phase. Its transpose has one for each phase of the stride, each with the
// taps that reach that phase, so that no inserted zero is ever multiplied. The kernel gradient is a
// convolution's correlation solved for the weights.
#pragma once

#include "geometry.h"

namespace layerkit::conv {

// Tap t of output j reads input origin + j * stride + t * dilation, or zero where that is outside
// [0, input_size). A pitch is the distance between neighbours in memory, in elements.
struct Axis {
  Index outputs, taps;
  Index input_size, origin, stride, dilation;
  Index input_pitch, output_pitch, tap_pitch;
};

// Samples, depth, height, width.
constexpr size_t kAxes = 4;
using Extents = std::array<Index, kAxes>;

// Outputs on a regular grid, all with the same taps.
struct Phase {
  std::array<Axis, kAxes> axes;
  Index output_offset, weight_offset;

  Index taps() const { return axes[1].taps * axes[2].taps * axes[3].taps; }
  Index outputs() const {
    return axes[0].outputs * axes[1].outputs * axes[2].outputs * axes[3].outputs;
  }
};

// The part of a phase that lies in some of its samples.
Phase of_samples(Phase phase, Range samples);

// `inputs` and `outputs` count the channels of one group. The pitches are those of the weights.
struct Channels {
  Index groups, inputs, outputs;
  Index group_pitch, input_pitch, output_pitch;
};

struct Correlation {
  Channels channels;
  std::vector<Phase> phases;
};

// A convolution from x (N, D, H, W, C) to y, with a kernel (kd, kh, kw, C / groups, C of y).
struct Shapes {
  std::vector<Index> x, kernel, y;
};

// From x to y, and from y back to x. The options are those of `read_geometry`, and `groups`.
Correlation convolution(const Shapes& shapes, const Options& options);
Correlation transposed_convolution(const Shapes& shapes, const Options& options);

}  // namespace layerkit::conv
