// A depthwise convolution that reads its weights, and if it can its input, where they lie.
#pragma once

#include "conv/io.h"

namespace layerkit::conv::direct {

// Runs the phases if they are depthwise, with plain floats for weights, and of a form that has a
// loop here. Returns whether it did.
[[nodiscard]] bool run_depthwise(const Channels& channels, const std::vector<Phase>& phases,
                                 const Arrays& arrays, const Workers& workers);

}  // namespace layerkit::conv::direct
