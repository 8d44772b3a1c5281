// The one form that every convolution is reduced to, and that each algorithm computes.
//
// A convolution is one correlation. Its transpose is one for each phase of the stride, each with
// the taps that reach that phase, so that no inserted zero is ever multiplied. The kernel gradient
// is a convolution's correlation solved for the weights.
#pragma once

#include "geometry.h"
#include "simd.h"

namespace layerkit::conv {

// One axis. Tap t of output j reads input origin + j * stride + t * dilation, or zero where that
// is outside [0, input_size). A pitch is the distance between neighbours, in floats.
struct Line {
  Index outputs, taps;
  Index input_size, origin, stride, dilation;
  Index input_pitch, output_pitch, tap_pitch;
};

// Samples, depth, height, width.
constexpr size_t kAxes = 4;
using Extents = std::array<Index, kAxes>;

struct Phase {
  std::array<Line, kAxes> lines;
  Index output_offset, weight_offset;

  Index taps() const { return lines[1].taps * lines[2].taps * lines[3].taps; }
  Index outputs() const {
    return lines[0].outputs * lines[1].outputs * lines[2].outputs * lines[3].outputs;
  }
};

// `inputs` and `outputs` count the channels of one group. The pitches are those of the weights.
struct Channels {
  Index groups, inputs, outputs;
  Index group_pitch, input_pitch, output_pitch;
};

// The kernel gradient reads `output` and writes `weights`, and has no bias.
struct Operands {
  const float* input;
  float* weights;
  const float* bias;
  float* output;
  Channels channels;
};

// The channels that one task connects. They count from the start of a voxel.
struct Block {
  Range inputs, outputs;
  Index weight_offset;
};

// Cuts each group's channels into blocks of at most so many, on the boundaries of vectors.
inline std::vector<Block> cut_channels(const Channels& channels, Index most_inputs,
                                       Index most_outputs) {
  const auto cut = [](Index total, Index most) {
    const Index unit = total > 4 * kLanes && most % (2 * kLanes) == 0 ? 2 * kLanes : kLanes;
    const Index units = ceil_div(total, unit), count = std::min(ceil_div(total, most), units);
    std::vector<Range> ranges;
    for (Index index = 0; index < count; ++index) {
      const Range part = part_of(units, count, index);
      ranges.push_back({part.first * unit, std::min(part.end * unit, total)});
    }
    return ranges;
  };
  const auto input_cuts = cut(channels.inputs, most_inputs);
  const auto output_cuts = cut(channels.outputs, most_outputs);
  std::vector<Block> blocks;
  for (Index group = 0; group < channels.groups; ++group) {
    const Index input = group * channels.inputs, output = group * channels.outputs;
    for (const Range& in : input_cuts) {
      for (const Range& out : output_cuts) {
        blocks.push_back({{input + in.first, input + in.end},
                          {output + out.first, output + out.end},
                          group * channels.group_pitch + in.first * channels.input_pitch +
                              out.first * channels.output_pitch});
      }
    }
  }
  return blocks;
}

// Up to a vector of weights, `pitch` apart.
struct WeightLanes {
  Index offset, pitch, count;

  LAYERKIT_INLINE Vec read(const float* weights) const {
    if (pitch == 1) return load(weights + offset, count);
    Vec value{};
    if (count >= kLanes) {
      unrolled<kLanes>([&](auto lane) { value[lane()] = weights[offset + lane * pitch]; });
    } else {
      for (Index lane = 0; lane < count; ++lane) value[lane] = weights[offset + lane * pitch];
    }
    return value;
  }

  LAYERKIT_INLINE void write(float* weights, Vec value) const {
    if (pitch == 1) return store(weights + offset, value, count);
    for (Index lane = 0; lane < std::min(count, kLanes); ++lane) {
      weights[offset + lane * pitch] = value[lane];
    }
  }
};

// Where a task keeps the inputs of `outputs` neighbouring outputs along one line: in `slots`
// places, with tap t of output j in place j * output_step + t * tap_step. That is the input's own
// order, unless a large stride or dilation would leave it mostly unread.
struct Window {
  Window() = default;
  Window(const Line& line, Index outputs)
      : outputs(outputs), stride(line.stride), dilation(line.dilation) {
    const Index span = (outputs - 1) * stride + std::max<Index>(line.taps - 1, 0) * dilation + 1;
    is_dense = span <= outputs * line.taps;
    slots = is_dense ? span : outputs * line.taps;
    output_step = is_dense ? stride : 1;
    tap_step = is_dense ? dilation : outputs;
  }

  // Which input a slot holds, counted from the first one.
  Index input(Index slot) const {
    return is_dense ? slot : slot % outputs * stride + slot / outputs * dilation;
  }

  Index outputs, stride, dilation;
  bool is_dense;
  Index slots, output_step, tap_step;
};

}  // namespace layerkit::conv
