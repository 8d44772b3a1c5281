// Moves Winograd's operands between the caller's arrays and the GEMMs' layouts, through the
// transforms of schemes.h.
//
// A panel's packed weights, and a kernel gradient's sums, are [point][term][output channel].
#pragma once

#include "conv/winograd/plan.h"
#include "gemm/prefetch_queue.h"
#include "scratch.h"

namespace layerkit::conv::winograd {

// In each part, the transformed inputs of one tile block: the A of the GEMMs, one for each point.
class PackedInputs {
 public:
  PackedInputs(const Tiling& tiling, const InputLayout& layout, Index parts)
      : tiling_(tiling), layout_(layout), values_(layout.size, parts) {}

  // The part holds `channels`, of which this packs `some`, from the boundary of a vector.
  void pack(const VoxelReader& input, const TileBlock& block, Range channels, Range some,
            Index part) const;

  const float* at_point(Index point, Index part) const {
    return values_.part(part) + point * layout_.point_pitch;
  }

  // The GEMM's two tables: the offset of each tile's first input, and from there of each term.
  void list_tiles(const TileBlock& block, Index* offsets) const;
  void list_terms(Index channels, Index* offsets) const;

 private:
  void pack_narrow(const VoxelReader& input, const TileBlock& block, Range tiles, Range channels,
                   float* packed) const;

  const Tiling& tiling_;
  const InputLayout layout_;
  const Scratch<> values_;
};

// Transforms some channels of a tile of the output's gradient, as those of an input.
void pack_output_gradient(const Scheme& scheme, const VoxelReader& gradient, const VoxelTile& tile,
                          Range channels, float* points, Index pitch);
// Transforms the sums of one tile and one panel back, and writes them. Returns whether they are
// all finite.
[[nodiscard]] bool unpack_output(const Scheme& scheme, const float* points, Index pitch,
                                 const VoxelWriter& output, const VoxelTile& tile, Range channels);

// The weights of some terms of one panel.
struct WeightBlock {
  const Tiling& tiling;
  const Channels& channels;
  const ChannelBlock& panel;
  Range terms;
};

// `packed` and `sums` start at the block's first term, with their points `point_pitch` apart.
void pack_weights(const WeightBlock& block, const WeightReader& weights, float* packed,
                  Index point_pitch);
// Returns whether they are all finite.
[[nodiscard]] bool unpack_weights(const WeightBlock& block, const float* sums, Index point_pitch,
                                  const WeightWriter& weights);

// Queues the cache lines that those will touch.
template <typename Weights>
void enqueue_weights(const WeightBlock& block, const Weights& weights, PrefetchQueue& queue);

}  // namespace layerkit::conv::winograd
