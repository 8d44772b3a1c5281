#include "conv/direct/plan.h"

namespace layerkit::conv::direct {
namespace {

// The most outputs in a box. Their sums stay in the second-level cache.
constexpr Index kBoxOutputs = 1024, kGradientBoxOutputs = 512;
// So many tasks for each thread even out their loads.
constexpr Index kTasksPerThread = 4;
// Weights that serve no more boxes than this are packed locally.
constexpr Index kFewBoxes = 2;
// Enough terms in a kernel gradient's channel block to repay packing the output's gradient.
constexpr Index kGradientBlockTerms = 384;

double cost_per_output(const Channels& channels, Index taps, Lanes lanes) {
  // Summing the lanes of a vector, and the slowing of a GEMM with a load for each multiply-add.
  constexpr double kLaneSum = 10, kLoadBound = 1.15;
  if (lanes == Lanes::kGroups) {
    return kLoadBound * taps * channels.inputs *
           ceil_div(channels.groups * channels.outputs, kLanes);
  }
  if (lanes == Lanes::kInputs) {
    return channels.groups * channels.outputs *
           (kLoadBound * taps * ceil_div(channels.inputs, kLanes) + kLaneSum);
  }
  const Index vectors = ceil_div(channels.outputs, kLanes);
  return channels.groups * taps * channels.inputs * (vectors == 1 ? kLoadBound : vectors);
}

// Few outputs make few boxes, so the tasks must come from the channels.
Index block_outputs(const Channels& channels, Index outputs) {
  constexpr Index kFewOutputs = 512, kEnoughBlocks = 8, kUnit = kMostPanelVectors / 2 * 2 * kLanes;
  if (outputs > kFewOutputs) return kMostBlockOutputs;
  return std::clamp(round_up(channels.groups * channels.outputs / kEnoughBlocks, kUnit),
                    std::min(2 * kUnit, Index{64}), kMostBlockOutputs);
}

// One tap that never meets the padding. Rows a multiple of 4 KiB apart would share a set of the
// first-level cache.
bool is_pointwise(const Phase& phase) {
  const auto is_inside = [](const Axis& axis) {
    return axis.taps == 1 &&
           inside(axis.origin, axis.stride, axis.outputs, axis.input_size).size() == axis.outputs;
  };
  return std::all_of(phase.axes.begin(), phase.axes.end(), is_inside) &&
         phase.axes[3].input_pitch * phase.axes[3].stride % 1024 != 0;
}

// A kernel gradient's register tile reads one cache line of each voxel. An even number of lines
// apart, those would crowd into some of the cache's sets.
ChannelLayout with_spread_voxels(ChannelLayout layout) {
  if (layout.voxel_pitch > 4 * kLineFloats) layout.voxel_pitch = spread(layout.voxel_pitch);
  return layout;
}

bool read_alike(const Phase& first, const Phase& second) {
  return std::equal(first.axes.begin(), first.axes.end(), second.axes.begin(),
                    [](const Axis& a, const Axis& b) {
                      return a.taps == b.taps && a.origin == b.origin && a.dilation == b.dilation;
                    });
}

}  // namespace

std::vector<Lanes> candidates(const Channels& channels, Index taps) {
  std::vector<Lanes> found{Lanes::kOutputs, Lanes::kInputs};
  // The weights of all groups must be the columns of one matrix.
  const bool are_even =
      channels.outputs == 1 || channels.group_pitch == channels.outputs * channels.output_pitch;
  if (channels.groups > 1 && are_even && channels.outputs < kLanes &&
      channels.inputs <= ChannelLayout::kMostGroupInputs) {
    found.insert(found.begin(), Lanes::kGroups);
  }
  std::stable_sort(found.begin(), found.end(), [&](Lanes a, Lanes b) {
    return cost_per_output(channels, taps, a) < cost_per_output(channels, taps, b);
  });
  return found;
}

double cost(const Channels& channels, const Phase& phase, Lanes lanes, bool are_weights_kept) {
  // Packing a vector of weights costs about as much as so many outputs.
  constexpr double kPacking = 30;
  return (phase.outputs() + (are_weights_kept ? kKeptWeightCost : kPacking)) *
         cost_per_output(channels, phase.taps(), lanes);
}

Plan::Plan(const Channels& channels, const std::vector<Phase>& given_phases, Lanes lanes,
           Index outputs, Index threads, std::optional<WeightPacking> forced_packing)
    : layout(channels, lanes, channels.inputs, block_outputs(channels, outputs)),
      boxes(given_phases, layout.voxel_pitch, kBoxOutputs,
            ceil_div(kTasksPerThread * threads, layout.blocks.size())),
      packing(forced_packing.value_or(boxes.count() <= kFewBoxes ? WeightPacking::kLocal
                                                                 : WeightPacking::kShared)) {
  phases.reserve(given_phases.size());
  for (const Phase& phase : given_phases) {
    InputLayout input(phase, boxes.extents(), layout.voxel_pitch);
    packed_input_size = std::max(packed_input_size, input.size());
    std::vector<Index> offsets(phase.taps() * layout.most_terms_per_tap);
    const Index terms = layout.list_terms(input, layout.blocks[0], offsets.data());
    const Index blocks = std::max<Index>(ceil_div(terms, PhaseTerms::kBlockTerms), 1);
    const bool repeats = !phases.empty() && read_alike(phases.back().input.phase, phase);
    phases.push_back({std::move(input), std::move(offsets), all_terms, blocks, repeats});
    all_terms += terms;
    k_blocks += blocks;
  }
  may_read_in_place = lanes == Lanes::kOutputs &&
                      std::all_of(given_phases.begin(), given_phases.end(), is_pointwise);
  // Channel blocks share their packed inputs, unless the boxes alone make too few tasks.
  const Index sets = layout.lanes == Lanes::kGroups ? layout.blocks.size() : channels.groups;
  const Index per_set = layout.blocks.size() / sets;
  const Index shares = std::min(ceil_div(kTasksPerThread * threads, boxes.count() * sets), per_set);
  for (Index index = 0; index < sets * shares; ++index) {
    const Range share = part_of(per_set, shares, index % shares);
    const Index first = index / shares * per_set;
    block_ranges.push_back({first + share.first, first + share.end});
  }
  box_ranges = guided_ranges(boxes.count(), threads);
}

GradientPlan::GradientPlan(const Channels& channels, const Phase& phase, Lanes lanes)
    : layout(with_spread_voxels({channels, lanes,
                                 round_up(ceil_div(kGradientBlockTerms, phase.taps()), kLineFloats),
                                 kMostBlockOutputs})),
      boxes({phase}, layout.voxel_pitch, kGradientBoxOutputs, 1),
      input(phase, boxes.extents(), layout.voxel_pitch),
      slices(count_slices(layout.blocks.size(),
                          std::min(boxes.count(), phase.outputs() / kGradientBoxOutputs))) {}

}  // namespace layerkit::conv::direct
