// How Winograd's method covers one phase of a correlation with tiles, and cuts them into blocks.
//
// Two axes are tiled, and together make a plane. The third is correlated directly: its taps join
// the input channels as the steps of each GEMM, which makes those long enough to repay the
// transforms. The tiles of a plane are numbered by sample, then down, then across.
#pragma once

#include "conv/blocking.h"
#include "conv/winograd/schemes.h"

namespace layerkit::conv::winograd {

// A tile of voxels in a volume. Only `rows` by `columns` of it exist; `offset` may lie outside.
struct VoxelTile {
  Index offset, row_pitch, column_pitch;
  Range rows, columns;
};

// A tile of taps, of which the first `rows` by `columns` exist.
struct TapTile {
  Index offset, row_pitch, column_pitch, rows, columns;
};

// Which of a phase's axes plays which part.
struct AxisOrder {
  size_t untiled, down, across;
};

// A stride splits the inputs into `phases`, which count as further channels, with fewer taps each.
// A dilation spaces out the outputs of a tile, so that `spacing` tiles interleave.
struct TiledAxis {
  TiledAxis(const Axis& axis, Index points, Index tile_outputs);

  Index taps(Index phase) const { return ceil_div(axis.taps - phase, period); }
  Index first_output(Index tile) const {
    // Spares two divisions for every tile.
    if (spacing == 1) return tile * tile_outputs;
    const Index interleaved = std::min(spacing, axis.outputs);
    return tile % interleaved + tile / interleaved * spacing * tile_outputs;
  }
  Index first_input(Index tile, Index phase) const {
    return axis.origin + first_output(tile) * axis.stride + phase * axis.dilation;
  }
  Range real_outputs(Index tile) const {
    return inside(first_output(tile), spacing, tile_outputs, axis.outputs);
  }
  // Of so many neighbouring tiles together.
  Range real_inputs(Index tile, Index phase, Index count = 1) const {
    const Index length = (count - 1) * tile_outputs + points;
    return inside(first_input(tile, phase), spacing * axis.stride, length, axis.input_size);
  }
  // Between neighbours in a tile.
  Index input_pitch() const { return spacing * axis.stride * axis.input_pitch; }
  Index output_pitch() const { return spacing * axis.output_pitch; }

  Axis axis;
  Index points, tile_outputs, spacing;
  // So many taps apart, two taps read the same phase of the inputs.
  Index period;
  Index phases, tiles;
};

// The same tiles in each of some planes. They are the rows of a GEMM, plane by plane.
struct TileBlock {
  Range tiles, planes;

  Index rows() const { return tiles.size() * planes.size(); }
};

class Tiling {
 public:
  Tiling(const Phase& phase, const Scheme& scheme, AxisOrder order, Index most_rows);

  // Cuts the blocks anew, to about so many rows.
  void limit_rows(Index most_rows);

  bool fits() const { return down.taps(0) <= scheme->taps[0] && across.taps(0) <= scheme->taps[1]; }
  Index input_phases() const { return down.phases * across.phases; }
  // A term is a tap of the untiled axis, an input phase and an input channel.
  Index terms(Index input_channels) const { return untiled.taps * input_phases() * input_channels; }

  Index all_rows() const { return tiles_per_plane * untiled.outputs; }
  Index most_rows() const { return most_tiles * most_planes; }
  Index blocks() const { return ceil_div(tiles_per_plane, most_tiles) * plane_cuts_; }
  TileBlock block(Index index) const;

  // Which plane of the input lies in a place of a block's packed planes, or -1 for padding.
  Index input_plane(const TileBlock& block, Index place) const {
    const Index plane =
        untiled.origin + block.planes.first * untiled.stride + packed_planes.input(place);
    return plane >= 0 && plane < untiled.input_size ? plane : -1;
  }

  Index sample(Index tile) const { return position(tile)[0]; }

  // How many tiles lie side by side, from this one on.
  Index neighbours(Index tile) const {
    return across.spacing > 1 ? 1 : across.tiles - tile % across.tiles;
  }

  // In the first plane. So many neighbours count as one wide tile.
  LAYERKIT_INLINE VoxelTile input_tile(Index tile, Index input_phase, Index count = 1) const {
    const auto [sample, row, column] = position(tile);
    const Index row_phase = input_phase / across.phases, column_phase = input_phase % across.phases;
    return {sample * phase.axes[0].input_pitch +
                down.first_input(row, row_phase) * down.axis.input_pitch +
                across.first_input(column, column_phase) * across.axis.input_pitch,
            down.input_pitch(), across.input_pitch(), down.real_inputs(row, row_phase),
            across.real_inputs(column, column_phase, count)};
  }

  LAYERKIT_INLINE VoxelTile output_tile(Index tile) const {
    const auto [sample, row, column] = position(tile);
    return {phase.output_offset + sample * phase.axes[0].output_pitch +
                down.first_output(row) * down.axis.output_pitch +
                across.first_output(column) * across.axis.output_pitch,
            down.output_pitch(), across.output_pitch(), down.real_outputs(row),
            across.real_outputs(column)};
  }

  // Lists the outputs of each row of a block.
  void list_output_tiles(const TileBlock& block, VoxelTile* tiles) const;
  TapTile tap_tile(Index untiled_tap, Index input_phase) const;

  Phase phase;
  const Scheme* scheme;
  AxisOrder order;
  Axis untiled;
  TiledAxis down, across;
  // Of all samples.
  Index tiles_per_plane;
  // In a block.
  Index most_tiles, most_planes;
  PackedAxis packed_planes;

 private:
  // Sample, down, across.
  std::array<Index, 3> position(Index tile) const {
    return {tile / across.tiles / down.tiles, tile / across.tiles % down.tiles,
            tile % across.tiles};
  }

  Index plane_cuts_;
};

}  // namespace layerkit::conv::winograd
