// The pieces of a plan that both methods use.
#pragma once

#include <optional>

#include "conv/correlation.h"
#include "simd.h"

namespace layerkit::conv {

enum class WeightPacking {
  // Once, before the tasks start, for all of them.
  kShared,
  // By each task, just before it needs them. They then never leave the cache, which is better for
  // weights that serve few rows.
  kLocal,
};

// Reading a vector of weights that were packed before the call, in vector multiply-adds.
constexpr double kKeptWeightCost = 10;

// Rows a multiple of 1 KiB apart would crowd into a few sets of the cache.
constexpr Index uncrowded(Index pitch) { return pitch % 256 == 0 ? pitch + kLineFloats : pitch; }

// The channels that one task connects. They count from the start of a voxel.
struct ChannelBlock {
  Range inputs, outputs;
  Index weight_offset;

  Index output_vectors() const { return ceil_div(outputs.size(), kLanes); }
};

// Cuts each group's channels into blocks of at most so many, on the boundaries of vectors.
std::vector<ChannelBlock> cut_channels(const Channels& channels, Index most_inputs,
                                       Index most_outputs);

// As in OpenMP's guided schedule, within each thread's share: first long ranges, in which a task
// can prefetch its next block, and then ever shorter ones, which let the threads finish together.
std::vector<Range> guided_ranges(Index count, Index threads);

// Into how many slices a kernel gradient's sum over the voxels is cut (slices.h), if the volume is
// worth `most`. Channel blocks are tasks too, and need no extra sum, so a large kernel gets few
// slices, and the scratch stays small.
inline Index count_slices(Index channel_blocks, Index most) {
  // Enough for any machine. Sums are cut by this number, and never by that of the threads.
  constexpr Index kEnoughTasks = 128;
  return std::clamp<Index>(most, 1, ceil_div(kEnoughTasks, channel_blocks));
}

// How the inputs of `outputs` neighbouring outputs are packed along one axis: in `length` places,
// with tap t of output j in place j * output_step + t * tap_step. That is the input's own order,
// unless a large stride or dilation would leave it mostly unread.
struct PackedAxis {
  PackedAxis() = default;
  PackedAxis(const Axis& axis, Index outputs)
      : outputs(outputs), stride(axis.stride), dilation(axis.dilation) {
    const Index span = (outputs - 1) * stride + std::max<Index>(axis.taps - 1, 0) * dilation + 1;
    is_dense = span <= outputs * axis.taps;
    length = is_dense ? span : outputs * axis.taps;
    output_step = is_dense ? stride : 1;
    tap_step = is_dense ? dilation : outputs;
  }

  // Which input a place holds, counted from the first one.
  Index input(Index place) const {
    return is_dense ? place : place % outputs * stride + place / outputs * dilation;
  }

  Index outputs, stride, dilation;
  bool is_dense;
  Index length, output_step, tap_step;
};

}  // namespace layerkit::conv
