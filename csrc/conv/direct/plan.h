// The plans of the direct method, which serves any geometry. forward.cc and kernel_grad.cc run
// them.
#pragma once

#include "conv/direct/channel_layout.h"
#include "conv/io.h"

namespace layerkit::conv::direct {

// The ways to fill the lanes that these channels permit, the cheapest first.
std::vector<Lanes> candidates(const Channels& channels, Index taps);

// In vector multiply-adds.
double cost(const Channels& channels, const Phase& phase, Lanes lanes, bool are_weights_kept);

// The K of one phase's GEMM: its terms, which are the same for every channel block.
struct PhaseTerms {
  // So many terms of a panel stay in the first-level cache.
  static constexpr Index kBlockTerms = (kMostPanelVectors > 3 ? 2048 : 3072) / kLanes;

  Range k_block(Index index) const { return part_of(offsets.size(), k_blocks, index); }

  InputLayout input;
  // Of each term, in the packed inputs.
  std::vector<Index> offsets;
  // Its place among the terms of all phases.
  Index first;
  // At least one: a phase without taps still writes the bias.
  Index k_blocks;
  // Whether the phase before it packs the same inputs, as where the window equals the stride.
  bool has_inputs_of_last;
};

// A task is a range of boxes and a range of channel blocks with the same inputs, in all phases.
struct Plan {
  // The channel blocks are chosen as if a phase had so many `outputs`.
  Plan(const Channels& channels, const std::vector<Phase>& phases, Lanes lanes, Index outputs,
       Index threads, std::optional<WeightPacking> forced_packing);

  struct Task {
    Range boxes, blocks;
  };
  Index tasks() const { return box_ranges.size() * block_ranges.size(); }
  Task task(Index index) const {
    return {box_ranges[index / block_ranges.size()], block_ranges[index % block_ranges.size()]};
  }

  // Shared weights are [channel block][K block][panel]. The threads have no say in that.
  Index shared_weights_size() const {
    return layout.blocks.size() * all_terms * layout.most_columns * kLanes;
  }
  Index weights_offset(const PhaseTerms& phase, Index block, Range terms) const {
    return (block * all_terms + phase.first + terms.first) * layout.most_columns * kLanes;
  }

  ChannelLayout layout;
  Boxes boxes;
  WeightPacking packing;
  std::vector<PhaseTerms> phases;
  std::vector<Range> box_ranges, block_ranges;
  // Of all phases.
  Index all_terms = 0, k_blocks = 0;
  // In floats, for the phase that needs most.
  Index packed_input_size = 0;
  // Whether the GEMM can do without packed inputs, if they are plain floats.
  bool may_read_in_place;
};

// A task is one slice of the boxes and one channel block.
struct GradientPlan {
  // Each voxel of a K block brings a cache line of inputs and a row of the panel to the
  // first-level cache.
  static constexpr Index kBlockVoxels = 128;

  GradientPlan(const Channels& channels, const Phase& phase, Lanes lanes);

  Index tasks() const { return slices * layout.blocks.size(); }

  ChannelLayout layout;
  Boxes boxes;
  InputLayout input;
  Index slices;
};

void pack_shared_weights(const Plan& plan, const WeightReader& weights, float* packed,
                         const Workers& workers);
// `shared` is null if the weights are local.
void run(const Plan& plan, const Arrays& arrays, const float* shared, const Workers& workers);
void run(const GradientPlan& plan, const GradientArrays& arrays, const Workers& workers);

}  // namespace layerkit::conv::direct
