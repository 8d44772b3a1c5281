// A depthwise convolution along lines of outputs.
//
// The GEMM would load an input for every multiplication. Here a register tile is some neighbouring
// outputs, and each input is loaded once for all the taps that read it. Sums run in the GEMM's
// order.
#pragma once

#include "conv/direct/plan.h"

namespace layerkit::conv::direct {

// A tile may read and write so many voxels past the end of its line.
constexpr Index kLineSlack = 16;

// Whether there is a loop for this phase, and its lines are long enough.
bool slides(const ChannelLayout& layout, const Phase& phase);

// One vector of channels, in lines of `length` outputs. The GEMM's rows are those of whole lines.
void multiply_lines(const Gemm& gemm, const InputLayout& input, Index length, Matrix sums);

}  // namespace layerkit::conv::direct
