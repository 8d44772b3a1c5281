// Plans as text. A line starts with the choice, and goes on with what follows from it:
//
//   direct lanes=outputs weights=shared phases=1 box=1x8x8x16 ...
//   winograd tile=4x4 taps=3x3 axes=HW weights=local tile_block=8x12 ...
//
// The words up to `weights` can also be forced. docs/kernels.md explains them all.
#pragma once

#include <set>
#include <string>

#include "conv/plan.h"

namespace layerkit::conv {

std::string describe(const Plan& plan);
std::string describe(const GradientPlan& plan);

// Admits only the candidates whose text has all of some words.
class Forced {
 public:
  explicit Forced(std::string_view words);

  bool allows(direct::Lanes lanes);
  bool allows(const winograd::Tiling& tiling);
  std::optional<WeightPacking> packing() const { return packing_; }

  // Throws, with a list of the candidates, if none was allowed.
  void check_met() const;

 private:
  bool has_all_words(const std::string& candidate);

  std::vector<std::string> words_;
  std::optional<WeightPacking> packing_;
  bool is_met_ = false;
  std::set<std::string> refused_;
};

}  // namespace layerkit::conv
