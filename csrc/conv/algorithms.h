// The ways to compute a correlation. Each has a cost, in vector multiply-adds, that follows from
// the shapes alone: timing would make results differ from run to run.
#pragma once

#include <optional>

#include "conv/correlation.h"
#include "conv/tiling.h"

namespace layerkit::conv {

// Enough tasks for any machine. Sums are cut by this number, and never by that of the threads.
constexpr Index kEnoughTasks = 128;

double direct_cost(const Channels& channels, const Phase& phase);
void direct_correlate(const Workers& workers, const Operands& operands,
                      const std::vector<Phase>& phases);
void direct_kernel_grad(const Workers& workers, const Operands& operands, const Phase& phase);

// Nothing, where the direct method costs less.
std::optional<Tiling> cheapest_tiling(const Channels& channels, const Phase& phase,
                                      bool is_gradient);
void winograd_correlate(const Workers& workers, const Operands& operands, Tiling tiling);
void winograd_kernel_grad(const Workers& workers, const Operands& operands, const Tiling& tiling);

}  // namespace layerkit::conv
