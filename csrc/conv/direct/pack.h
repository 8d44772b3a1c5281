// Moves the direct method's operands between the caller's arrays and the GEMM's layouts.
//
// Packed weights, and a kernel gradient's sums, are [panel][term][column][lane].
#pragma once

#include "conv/direct/plan.h"

namespace layerkit::conv::direct {

// Packs a block's channels of the inputs of `box`. The rest of each voxel is zeroed. It may write
// up to a vector past layout.size().
void pack_inputs(const ChannelLayout& channels, const InputLayout& layout, const VoxelReader& input,
                 const Box& box, const ChannelBlock& block, float* packed);

// The outputs of a box. They come in lines of `line` voxels, which are `pitch` apart.
struct VoxelList {
  const Index* offsets;
  Index line, pitch;
};

// Packs one panel's channels of the output's gradient at some voxels, as [voxel][column][lane].
void pack_output_gradient(const ChannelLayout& layout, Range channels, const VoxelReader& gradient,
                          const VoxelList& voxels, Range steps, float* packed);

// The weights of some terms of a channel block.
struct WeightBlock {
  const ChannelLayout& layout;
  const InputLayout& input;
  const ChannelBlock& channels;
  Range terms;
};

void pack_weights(const WeightBlock& block, const WeightReader& weights, float* packed);
// Each panel of `sums` has room for `panel_rows` terms.
void unpack_weights(const WeightBlock& block, const float* sums, Index panel_rows,
                    const WeightWriter& weights);

// These queue the cache lines that the functions above will touch.
void enqueue_inputs(const InputLayout& layout, const VoxelReader& input, const Box& box,
                    Range channels, PrefetchQueue& queue);
void enqueue_output_gradient(const Phase& phase, const VoxelReader& gradient, const Box& box,
                             Range channels, PrefetchQueue& queue);
template <typename Weights>
void enqueue_weights(const WeightBlock& block, const Weights& weights, PrefetchQueue& queue);

}  // namespace layerkit::conv::direct
