// A plan is every decision about one call: the method, the blocks, the packing and the tasks.
//
// It follows from the shapes and the number of threads, and touches no data. Nothing is timed,
// since that would make results differ from run to run. The threads affect only cuts that change
// no sum. plan_text.h prints a plan, and forces one.
#pragma once

#include <variant>

#include "conv/direct/plan.h"
#include "conv/winograd/plan.h"

namespace layerkit::conv {

// For a convolution or its transpose. Each phase belongs to one part.
struct Plan {
  // One phase each.
  std::vector<winograd::Plan> winograd;
  // All other phases together, since they interleave in the same cache lines of the output.
  std::optional<direct::Plan> direct;

  // Calls body(part, where its shared weights start among those of all parts). Returns their size.
  template <typename Body>
  Index for_each_part(const Body& body) const {
    Index size = 0;
    const auto visit = [&](const auto& part) {
      body(part, size);
      size += round_up(part.shared_weights_size(), kLineFloats);
    };
    std::for_each(winograd.begin(), winograd.end(), visit);
    if (direct) visit(*direct);
    return size;
  }
};

using GradientPlan = std::variant<direct::GradientPlan, winograd::GradientPlan>;

struct Constraints {
  Index threads;
  // Each output must be the plain sum of its own terms, which rules out Winograd's method.
  bool exact;
  // Words that the plan's text must have (plan_text.h). Empty, except in tests and for tuning.
  std::string_view forced;
  // If not zero, the weights are packed before the call, for a batch of so many samples. The plan
  // must read them that way, whatever `vmap` has made of the batch.
  Index kept_for_samples = 0;
};

// Both throw std::invalid_argument if no phase can be computed as forced.
Plan make_plan(const Correlation& correlation, const Constraints& constraints);
GradientPlan make_gradient_plan(const Correlation& correlation, const Constraints& constraints);

}  // namespace layerkit::conv
