// Queues the cache lines that Winograd's transforms will touch next.
#pragma once

#include "conv/io.h"
#include "conv/winograd/tiling.h"
#include "gemm/prefetch_queue.h"

namespace layerkit::conv::winograd {

class Prefetcher {
 public:
  Prefetcher(const Tiling& tiling, Index workers)
      : tiling_(tiling), queues_(PrefetchQueue::kRoom, workers), offsets_(kCapacity, workers) {}

  PrefetchQueue empty_queue(Index worker) const { return PrefetchQueue(queues_.part(worker)); }

  // `output` is a VoxelWriter, or the VoxelReader of its gradient.
  template <typename Volume>
  void enqueue_outputs(const Volume& output, const TileBlock& block, Range channels,
                       PrefetchQueue& queue, Index worker) const {
    Index* offsets = offsets_.part(worker);
    Index count = 0;
    for (Index tile = block.tiles.first; tile < block.tiles.end; ++tile) {
      count = list_lines(tiling_.output_tile(tile), channels, offsets, count);
    }
    for (Index plane = block.planes.first; plane < block.planes.end; ++plane) {
      queue.add(output, plane * tiling_.untiled.output_pitch, offsets, count);
    }
  }

  // Part `part` of `parts` of a block's inputs, so that each panel can fetch some.
  void enqueue_inputs(const VoxelReader& input, const TileBlock& block, Range channels, Index part,
                      Index parts, PrefetchQueue& queue, Index worker) const {
    Index* offsets = offsets_.part(worker);
    Index count = 0;
    const Range own = part_of(block.tiles.size(), parts, part);
    for (Index index = own.first; index < own.end; ++index) {
      const Index number = block.tiles.first + index;
      for (Index phase = 0; phase < tiling_.input_phases(); ++phase) {
        VoxelTile tile = tiling_.input_tile(number, phase);
        // The tile before this one holds its first columns.
        if (index > 0 && number % tiling_.across.tiles > 0) {
          tile.columns.first = std::max(tile.columns.first, tiling_.scheme->taps[1] - 1);
        }
        count = list_lines(tile, channels, offsets, count);
      }
    }
    for (Index place = 0; place < tiling_.packed_planes.length; ++place) {
      const Index plane = tiling_.input_plane(block, place);
      if (plane >= 0) queue.add(input, plane * tiling_.untiled.input_pitch, offsets, count);
    }
  }

 private:
  static constexpr Index kCapacity = PrefetchQueue::kCapacity;

  // Adds a tile's cache lines to the `count` in `offsets`, and returns the new count.
  static Index list_lines(const VoxelTile tile, Range channels, Index* offsets, Index count) {
    for (Index row = tile.rows.first; row < tile.rows.end; ++row) {
      for (Index column = tile.columns.first; column < tile.columns.end; ++column) {
        const Index voxel = tile.offset + row * tile.row_pitch + column * tile.column_pitch;
        for (Index at = channels.first; at < channels.end && count < kCapacity; at += kLineFloats) {
          offsets[count++] = voxel + at;
        }
      }
    }
    return count;
  }

  const Tiling& tiling_;
  const Scratch<PrefetchQueue::Entry> queues_;
  // Those of one plane.
  const Scratch<Index> offsets_;
};

}  // namespace layerkit::conv::winograd
