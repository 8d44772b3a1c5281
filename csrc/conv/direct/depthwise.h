// A depthwise convolution that reads its input and its weights where they lie.
#pragma once

#include "conv/io.h"

namespace layerkit::conv::direct {

// Runs the phases if they are depthwise, on plain floats, and of a form that has a loop here.
// Returns whether it did.
[[nodiscard]] bool run_depthwise(const Channels& channels, const std::vector<Phase>& phases,
                                 const Arrays& arrays, const Workers& workers);

}  // namespace layerkit::conv::direct
