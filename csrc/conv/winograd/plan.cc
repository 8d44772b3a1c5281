#include "conv/winograd/plan.h"

#include "gemm/indirect.h"

namespace layerkit::conv::winograd {
namespace {

// The rows of a tile block: with more, narrow layers outgrow the second-level cache, and with
// fewer, wide ones wait for their weights.
constexpr Index kBlockRows = 48, kGradientBlockRows = 48, kLeastBlockRows = 24;
// Weights that serve no more tile blocks than this are packed locally.
constexpr Index kFewTileBlocks = 3;
// So many terms of a panel, at every point, stay in the second-level cache beside its sums.
constexpr Index kBlockTerms = 96;
// A kernel gradient's channel block transforms its own channels of both operands. Larger ones would
// repeat less of that, but their inputs would leave the second-level cache.
constexpr Index kGradientBlockChannels = 64;
// Enough tiles in a slice to repay transforming its sums back.
constexpr Index kLeastSliceRows = 128;

bool is_line(const Scheme& scheme) { return scheme.points[0] == 1; }

bool are_narrow(const Tiling& tiling, Index channels) {
  const Index phases = tiling.input_phases();
  return phases > 1 && channels <= kLanes / 2 && phases * channels <= 2 * kLanes;
}

// No sum depends on how the tiles are blocked, so the blocks may shrink to feed many threads.
Tiling blocked_for(Index threads, Tiling tiling) {
  // A second block of a few rows would not repay packing the weights again.
  if (tiling.all_rows() <= kBlockRows * 4 / 3) tiling.limit_rows(2 * kBlockRows);
  while (tiling.blocks() > kFewTileBlocks && tiling.blocks() < threads &&
         tiling.most_rows() * 3 / 4 >= kLeastBlockRows) {
    tiling.limit_rows(tiling.most_rows() * 3 / 4);
  }
  return tiling;
}

// Cuts the outputs of a block into panels.
void add_panels(const ChannelBlock& block, const Channels& channels,
                std::vector<ChannelBlock>& panels) {
  const Index vectors = block.output_vectors(), count = panel_count(vectors);
  for (Index index = 0; index < count; ++index) {
    const Range part = part_of(vectors, count, index);
    const Index first = block.outputs.first + part.first * kLanes;
    panels.push_back({block.inputs,
                      {first, std::min(first + part.size() * kLanes, block.outputs.end)},
                      block.weight_offset + part.first * kLanes * channels.output_pitch});
  }
}

Index widest(const std::vector<ChannelBlock>& panels) {
  Index vectors = 0;
  for (const ChannelBlock& panel : panels) vectors = std::max(vectors, panel.output_vectors());
  return vectors * kLanes;
}

std::vector<ChannelBlock> usual_gradient_blocks(const Channels& channels, const Tiling& tiling) {
  // A tile along one axis has a quarter of the points, or fewer.
  const Index most = kGradientBlockChannels * (is_line(*tiling.scheme) ? 3 : 1);
  return cut_channels(channels, most, most);
}

// Unlike the slices, the channel blocks change no sum, so they may shrink to feed many threads.
std::vector<ChannelBlock> gradient_blocks(const Channels& channels, const Tiling& tiling,
                                          Index slices, Index threads) {
  std::vector<ChannelBlock> blocks = usual_gradient_blocks(channels, tiling);
  if (slices * Index(blocks.size()) >= threads) return blocks;
  return cut_channels(channels, kLineFloats, kLineFloats);
}

Index most_inputs_of(const std::vector<ChannelBlock>& blocks) {
  Index most = 0;
  for (const ChannelBlock& block : blocks) most = std::max(most, block.inputs.size());
  return most;
}

}  // namespace

std::vector<Tiling> candidates(const Phase& phase, bool is_gradient) {
  // Those that read memory in the longest runs come first.
  constexpr AxisOrder kOrders[] = {{1, 2, 3}, {1, 3, 2}, {2, 1, 3}, {3, 1, 2}, {2, 3, 1}};
  std::vector<Tiling> tilings;
  if (phase.taps() <= 1) return tilings;
  tilings.reserve(std::size(kOrders) * schemes().size());
  for (const AxisOrder order : kOrders) {
    for (const Scheme& scheme : schemes()) {
      tilings.emplace_back(
          phase, scheme, order,
          is_gradient ? kGradientBlockRows * (is_line(scheme) ? 2 : 1) : kBlockRows);
      if (!tilings.back().fits()) tilings.pop_back();
    }
  }
  return tilings;
}

Tiling forward_tiling(const Phase& phase, const Scheme& scheme, AxisOrder order) {
  return {phase, scheme, order, kBlockRows};
}

double cost(const Channels& channels, const Tiling& tiling, bool is_gradient,
            bool are_weights_kept) {
  // Fitted to measurements. The first three transform one vector at one point of a tile.
  constexpr double kInputPoint = 9, kOutputPoint = 6, kWeightPoint = 28;
  // Starting a row of the GEMM, and the slowing of one with a load for each multiply-add.
  constexpr double kRowStart = 3, kLoadBound = 1.15;
  const double vectors = ceil_div(channels.outputs, kLanes), terms = tiling.terms(channels.inputs);
  const double rows = tiling.all_rows();
  const double padded_rows = is_gradient ? rows : rows + 1;
  const double products = padded_rows * (terms + kRowStart) * (vectors == 1 ? kLoadBound : vectors);
  const double input_tiles = tiling.tiles_per_plane * tiling.packed_planes.length *
                             ceil_div(tiling.untiled.outputs, tiling.most_planes);
  // Narrow phases are transformed together, but still read one by one.
  const double phases = tiling.input_phases() * (are_narrow(tiling, channels.inputs) ? 0.6 : 1);
  const double inputs = input_tiles * phases * ceil_div(channels.inputs, kLanes);
  return channels.groups * tiling.scheme->size() *
         (products + kInputPoint * inputs + kOutputPoint * rows * vectors +
          (are_weights_kept ? kKeptWeightCost : kWeightPoint) * terms * vectors);
}

InputLayout::InputLayout(const Tiling& tiling, Index most_channels)
    : has_narrow_phases(are_narrow(tiling, most_channels)),
      phase_pitch(has_narrow_phases ? most_channels : round_up(most_channels, kLanes)),
      tile_pitch(uncrowded(round_up(tiling.input_phases() * phase_pitch, kLanes))),
      plane_pitch(tiling.most_tiles * tile_pitch),
      point_pitch(spread(tiling.packed_planes.length * plane_pitch)),
      size(tiling.scheme->size() * point_pitch) {}

Plan::Plan(const Channels& channels, const Tiling& chosen, Index threads,
           std::optional<WeightPacking> forced_packing)
    : channels(channels),
      tiling(blocked_for(threads, chosen)),
      input(tiling, channels.inputs),
      packing(forced_packing.value_or(tiling.blocks() <= kFewTileBlocks ? WeightPacking::kLocal
                                                                        : WeightPacking::kShared)),
      k_blocks(packing == WeightPacking::kLocal
                   ? ceil_div(tiling.terms(channels.inputs), kBlockTerms)
                   : 1),
      tile_block_ranges(guided_ranges(tiling.blocks(), threads)) {
  for (const ChannelBlock& group : cut_channels(channels, channels.inputs, channels.outputs)) {
    add_panels(group, channels, panels);
  }
  widest_panel = widest(panels);
  // Few tile blocks make few tasks, so their panels are shared out too.
  const Index per_group = panels.size() / channels.groups;
  shares_inputs = per_group > 1 && tiling.blocks() * channels.groups < 2 * threads;
  panel_shares = shares_inputs ? per_group : 1;
}

Plan::Task Plan::task(Index index) const {
  const Index per_group = panels.size() / channels.groups;
  const Index first = index / panel_shares % channels.groups * per_group;
  const Range share = part_of(per_group, panel_shares, index % panel_shares);
  return {tile_block_ranges[index / panel_shares / channels.groups],
          {first + share.first, first + share.end}};
}

Range Plan::k_block(Index index) const {
  // On the boundaries of vectors, which weights are transposed in.
  const Index terms = tiling.terms(channels.inputs);
  const Range vectors = part_of(ceil_div(terms, kLanes), k_blocks, index);
  return {vectors.first * kLanes, std::min(vectors.end * kLanes, terms)};
}

GradientPlan::GradientPlan(const Channels& channels, const Tiling& tiling, Index threads)
    : channels(channels),
      tiling(tiling),
      slices(count_slices(usual_gradient_blocks(channels, tiling).size(),
                          std::min(tiling.blocks(), tiling.all_rows() / kLeastSliceRows))),
      blocks(gradient_blocks(channels, tiling, slices, threads)),
      most_inputs(most_inputs_of(blocks)),
      input(tiling, most_inputs),
      panels(blocks.size()) {
  for (size_t index = 0; index < blocks.size(); ++index) {
    add_panels(blocks[index], channels, panels[index]);
    most_panels = std::max<Index>(most_panels, panels[index].size());
    widest_panel = std::max(widest_panel, widest(panels[index]));
  }
}

}  // namespace layerkit::conv::winograd
