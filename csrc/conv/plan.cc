// Chooses each phase's method: the cheapest of all candidates, in vector multiply-adds.
#include "conv/plan.h"

#include "conv/plan_text.h"

namespace layerkit::conv {
namespace {

// The direct method is exact on zeros and rounds less, so a close call goes to it.
constexpr double kWinogradMargin = 0.82;
// Earlier tilings read memory in longer runs, and keep a tie.
constexpr double kTie = 0.97;

class Chooser {
 public:
  Chooser(const Channels& channels, const Constraints& constraints, bool is_gradient)
      : forced(constraints.forced),
        channels_(channels),
        exact_(constraints.exact),
        is_gradient_(is_gradient),
        are_kept_(constraints.kept_for_samples > 0) {}

  // Winograd's best tiling, or nothing where the direct method is to run.
  std::optional<winograd::Tiling> tiling(const Phase& phase) {
    double least = __builtin_inf();
    if (const auto lanes = allowed_lanes(phase.taps())) {
      least = kWinogradMargin * direct::cost(channels_, phase, *lanes, are_kept_);
    }
    std::optional<winograd::Tiling> best;
    if (exact_) return best;
    for (const winograd::Tiling& tiling : winograd::candidates(phase, is_gradient_)) {
      if (!forced.allows(tiling)) continue;
      if (const double cost = winograd::cost(channels_, tiling, is_gradient_, are_kept_);
          cost < least) {
        least = kTie * cost;
        best = tiling;
      }
    }
    return best;
  }

  // A phase that cannot be computed as forced, such as one with a single tap, goes direct.
  direct::Lanes lanes(Index taps) {
    const auto allowed = allowed_lanes(taps);
    return allowed ? *allowed : direct::candidates(channels_, taps).front();
  }

  Forced forced;

 private:
  std::optional<direct::Lanes> allowed_lanes(Index taps) {
    for (const direct::Lanes lanes : direct::candidates(channels_, taps)) {
      if (forced.allows(lanes)) return lanes;
    }
    return std::nullopt;
  }

  Channels channels_;
  bool exact_, is_gradient_, are_kept_;
};

}  // namespace

Plan make_plan(const Correlation& correlation, const Constraints& constraints) {
  const Channels& channels = correlation.channels;
  Chooser choose(channels, constraints, false);
  const std::optional<WeightPacking> packing =
      constraints.kept_for_samples ? WeightPacking::kShared : choose.forced.packing();
  const auto as_planned = [&](const Phase& phase) {
    return constraints.kept_for_samples ? of_samples(phase, {0, constraints.kept_for_samples})
                                        : phase;
  };
  Plan plan;
  std::vector<Phase> direct_phases;
  Index most_taps = 0;
  for (const Phase& phase : correlation.phases) {
    if (const auto tiling = choose.tiling(as_planned(phase))) {
      plan.winograd.emplace_back(channels,
                                 winograd::forward_tiling(phase, *tiling->scheme, tiling->order),
                                 constraints.threads, packing);
    } else {
      direct_phases.push_back(phase);
      most_taps = std::max(most_taps, phase.taps());
    }
  }
  choose.forced.check_met();
  if (!direct_phases.empty()) {
    plan.direct.emplace(channels, direct_phases, choose.lanes(most_taps),
                        as_planned(direct_phases[0]).outputs(), constraints.threads, packing);
  }
  return plan;
}

GradientPlan make_gradient_plan(const Correlation& correlation, const Constraints& constraints) {
  const Channels& channels = correlation.channels;
  const Phase& phase = correlation.phases.front();
  Chooser choose(channels, constraints, true);
  const auto tiling = choose.tiling(phase);
  choose.forced.check_met();
  if (tiling) return winograd::GradientPlan(channels, *tiling, constraints.threads);
  return direct::GradientPlan(channels, phase, choose.lanes(phase.taps()));
}

}  // namespace layerkit::conv
