// Chooses Winograd's tile size and axes, or the direct method, from the shapes alone.
#include "conv/algorithms.h"
#include "conv/winograd_layout.h"

namespace layerkit::conv {
namespace {

// Tiles in a bundle: with more, narrow layers outgrow the second-level cache, and with fewer, wide
// ones wait for their weights.
constexpr Index kBundleRows = 96, kGradientBundleRows = 72;

// In vector multiply-adds, fitted to measurements.
double cost_of(const Tiling& tiling, const Channels& channels, bool is_gradient) {
  constexpr double kInputPoint = 9, kOutputPoint = 6, kWeightPoint = 35, kProductStart = 3;
  const double vectors = ceil_div(channels.outputs, kLanes),
               terms = count_terms(tiling, channels.inputs);
  const double rows = tiling.piles * tiling.stack.outputs;
  const double padded_rows = is_gradient ? rows : rows + tile_rows(2) / 2;
  const double slots =
      tiling.piles * tiling.window.slots * ceil_div(tiling.stack.outputs, tiling.most_planes);
  const double products = padded_rows * (terms + kProductStart) * (vectors == 1 ? 1.15 : vectors);
  const double inputs = slots * tiling.input_phases() * ceil_div(channels.inputs, kLanes);
  return channels.groups * tiling.scheme->size() *
         (products + kInputPoint * inputs + kOutputPoint * rows * vectors +
          kWeightPoint * terms * vectors);
}

}  // namespace

std::optional<Tiling> cheapest_tiling(const Channels& channels, const Phase& phase,
                                      bool is_gradient) {
  // The direct method is exact on zeros and rounds less, so a close call goes to it.
  constexpr double kMargin = 0.82, kTie = 0.97;
  double least = kMargin * direct_cost(channels, phase);
  std::optional<Tiling> best;
  if (phase.taps() <= 1) return best;
  constexpr std::array<size_t, 3> kOrders[] = {
      {1, 2, 3}, {1, 3, 2}, {2, 1, 3}, {3, 1, 2}, {2, 3, 1}};
  for (const auto& axes : kOrders) {
    for (const Scheme& scheme : schemes()) {
      const Tiling tiling(phase, scheme, axes, is_gradient ? kGradientBundleRows : kBundleRows);
      if (!tiling.fits()) continue;
      // Earlier orders read memory in longer runs, and keep a tie.
      if (const double cost = cost_of(tiling, channels, is_gradient); cost < least) {
        least = kTie * cost;
        best = tiling;
      }
    }
  }
  return best;
}

}  // namespace layerkit::conv
