// Moves Winograd's operands between the caller's arrays and the GEMMs' layouts, through the
// transforms of schemes.h.
//
// A panel's packed weights, and a kernel gradient's sums, are [point][term][output channel].
#pragma once

#include "conv/winograd/plan.h"
#include "scratch.h"

namespace layerkit::conv::winograd {

// Each worker's transformed inputs of one tile block: the A of the GEMMs, one for each point.
class PackedInputs {
 public:
  PackedInputs(const Tiling& tiling, const InputLayout& layout, Index workers)
      : tiling_(tiling),
        layout_(layout),
        values_(layout.size, workers),
        tiles_(tiling.most_tiles * tiling.input_phases(), workers) {}

  void pack(VoxelReader input, const TileBlock& block, Range channels, Index worker) const;

  const float* at_point(Index point, Index worker) const {
    return values_.part(worker) + point * layout_.point_pitch;
  }

  // The GEMM's two tables: the offset of each tile's first input, and from there of each term.
  void list_tiles(const TileBlock& block, Index* offsets) const;
  void list_terms(Index channels, Index* offsets) const;

 private:
  const Tiling& tiling_;
  const InputLayout layout_;
  const Scratch<> values_;
  const Scratch<VoxelTile> tiles_;
};

// The weights of one panel at one tap of the untiled axis.
struct WeightBlock {
  const Tiling& tiling;
  const Channels& channels;
  const ChannelBlock& panel;
  Index tap;
};

// `packed` and `sums` are those of the whole panel, with their points `point_pitch` apart.
void pack_weights(const WeightBlock& block, WeightReader weights, float* packed, Index point_pitch);
void unpack_weights(const WeightBlock& block, const float* sums, Index point_pitch,
                    WeightWriter weights);

}  // namespace layerkit::conv::winograd
