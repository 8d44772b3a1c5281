// The plans of Winograd's method, which needs up to four times fewer multiplications than the
// direct one. forward.cc and kernel_grad.cc run them.
#pragma once

#include "conv/io.h"
#include "conv/winograd/tiling.h"
#include "scratch.h"

namespace layerkit::conv::winograd {

// Each scheme on each choice of axes, where it has room for the taps.
std::vector<Tiling> candidates(const Phase& phase, bool is_gradient);

Tiling forward_tiling(const Phase& phase, const Scheme& scheme, AxisOrder order);

// In vector multiply-adds.
double cost(const Channels& channels, const Tiling& tiling, bool is_gradient,
            bool are_weights_kept);

// A block's packed inputs, as [point][plane][tile][input phase][channel]. In floats.
struct InputLayout {
  InputLayout(const Tiling& tiling, Index most_channels);

  // Whether the phases share vectors, as those of an image's few channels do.
  bool has_narrow_phases;
  Index phase_pitch, tile_pitch, plane_pitch, point_pitch, size;
};

// A task is a range of tile blocks, one group, and a share of that group's panels.
struct Plan {
  Plan(const Channels& channels, const Tiling& tiling, Index threads,
       std::optional<WeightPacking> forced_packing);

  struct Task {
    Range tile_blocks, panels;
  };
  Index tasks() const { return tile_block_ranges.size() * channels.groups * panel_shares; }
  Task task(Index index) const;
  Range k_block(Index index) const;

  // Packed weights are [panel][point][term of a K block]. The threads have no say in that.
  Index weight_pitch() const {
    return spread(ceil_div(tiling.terms(channels.inputs), k_blocks * kLanes) * kLanes *
                  widest_panel);
  }
  Index panel_size() const { return tiling.scheme->size() * weight_pitch(); }
  Index shared_weights_size() const { return panels.size() * panel_size(); }

  Channels channels;
  Tiling tiling;
  InputLayout input;
  WeightPacking packing;
  // Local weights are packed and multiplied in so many K blocks, which stay in the cache.
  Index k_blocks;
  // Of all groups, each with all its group's inputs.
  std::vector<ChannelBlock> panels;
  // In floats.
  Index widest_panel;
  std::vector<Range> tile_block_ranges;
  // Whether the inputs of all tile blocks are transformed first, for all tasks. Then each task has
  // one panel.
  bool shares_inputs;
  Index panel_shares;
};

// A task is one slice of the tile blocks and one channel block.
struct GradientPlan {
  GradientPlan(const Channels& channels, const Tiling& tiling, Index threads);

  Index tasks() const { return slices * blocks.size(); }

  Channels channels;
  Tiling tiling;
  Index slices;
  std::vector<ChannelBlock> blocks;
  Index most_inputs;
  InputLayout input;
  // Of each channel block.
  std::vector<std::vector<ChannelBlock>> panels;
  Index most_panels = 0, widest_panel = 0;
};

void pack_shared_weights(const Plan& plan, const WeightReader& weights, float* packed,
                         const Workers& workers);

// The transforms mix all the values of a tile. So they would spread a NaN or an infinity to sums
// that do not read it, and may overflow where no sum does. So both of these give up once a sum is
// not finite, and leave that work to the direct method.
//
// Returns the runs of samples that it gave up on. `shared` is null if the weights are local.
[[nodiscard]] std::vector<Range> run(const Plan& plan, const Arrays& arrays, const float* shared,
                                     const Workers& workers);
// Returns whether it finished.
[[nodiscard]] bool run(const GradientPlan& plan, const GradientArrays& arrays,
                       const Workers& workers);

}  // namespace layerkit::conv::winograd
