// Moves the direct method's operands between the caller's arrays and the GEMM's layouts.
//
// Packed weights, and a kernel gradient's sums, are [panel][term][column][lane].
#pragma once

#include "conv/direct/plan.h"

namespace layerkit::conv::direct {

// Packs some channels of the inputs of `box`. The rest of each voxel is zeroed. It may write up to
// a vector past layout.size().
void pack_inputs(const InputLayout& layout, VoxelReader input, const Box& box, Range channels,
                 float* packed);

// Packs one panel of the output's gradient at `count` voxels, as [voxel][column][lane].
void pack_output_gradient(const ChannelLayout& layout, const ChannelBlock& block,
                          const Panel& panel, VoxelReader gradient, const Index* voxels,
                          Index count, float* packed);

// The weights of some terms of a channel block.
struct WeightBlock {
  const ChannelLayout& layout;
  const InputLayout& input;
  const ChannelBlock& channels;
  Range terms;
};

void pack_weights(const WeightBlock& block, WeightReader weights, float* packed);
// Each panel of `sums` has room for `panel_rows` terms.
void unpack_weights(const WeightBlock& block, const float* sums, Index panel_rows,
                    WeightWriter weights);

// These queue the cache lines that the functions above will touch.
void enqueue_box(const InputLayout& layout, const Box& box, const ChannelBlock& block,
                 const GradientArrays& arrays, PrefetchQueue& queue);
template <typename Weights>
void enqueue_weights(const WeightBlock& block, Weights weights, PrefetchQueue& queue);

}  // namespace layerkit::conv::direct
