#include "conv/winograd/tiling.h"

#include <numeric>

#include "gemm/indirect.h"

namespace layerkit::conv::winograd {

TiledAxis::TiledAxis(const Axis& axis, Index points, Index tile_outputs)
    : axis(axis),
      points(points),
      tile_outputs(tile_outputs),
      spacing(axis.dilation / std::gcd(axis.stride, axis.dilation)),
      period(axis.stride * spacing / axis.dilation),
      phases(std::min(period, axis.taps)),
      tiles(std::min(spacing, axis.outputs) * ceil_div(axis.outputs, spacing * tile_outputs)) {}

Tiling::Tiling(const Phase& phase, const Scheme& scheme, AxisOrder order, Index most_rows)
    : phase(phase),
      scheme(&scheme),
      order(order),
      untiled(phase.axes[order.untiled]),
      down(phase.axes[order.down], scheme.points[0], scheme.outputs(0)),
      across(phase.axes[order.across], scheme.points[1], scheme.outputs(1)),
      tiles_per_plane(phase.axes[0].outputs * down.tiles * across.tiles) {
  limit_rows(most_rows);
}

void Tiling::limit_rows(Index most_rows) {
  // Neighbouring planes share inputs, and neighbouring tiles share cache lines and pages.
  const Index wanted_tiles =
      std::min(untiled.taps > untiled.stride ? kUsualRegisterRows : most_rows, tiles_per_plane);
  plane_cuts_ = ceil_div(untiled.outputs, std::max<Index>(most_rows / wanted_tiles, 1));
  most_planes = ceil_div(untiled.outputs, plane_cuts_);
  const Index register_tiles = std::max<Index>(most_rows / most_planes / kUsualRegisterRows, 1);
  most_tiles = std::min(tiles_per_plane, register_tiles * kUsualRegisterRows);
  packed_planes = PackedAxis(untiled, most_planes);
}

TileBlock Tiling::block(Index index) const {
  const Index first = index / plane_cuts_ * most_tiles;
  return {{first, std::min(first + most_tiles, tiles_per_plane)},
          part_of(untiled.outputs, plane_cuts_, index % plane_cuts_)};
}

void Tiling::list_output_tiles(const TileBlock& block, VoxelTile* tiles) const {
  const Index per_plane = block.tiles.size(), planes = block.planes.size();
  for (Index index = 0; index < per_plane; ++index) {
    VoxelTile tile = output_tile(block.tiles.first + index);
    tile.offset += block.planes.first * untiled.output_pitch;
    for (Index plane = 0; plane < planes; ++plane, tile.offset += untiled.output_pitch) {
      tiles[plane * per_plane + index] = tile;
    }
  }
}

TapTile Tiling::tap_tile(Index untiled_tap, Index input_phase) const {
  const Index row_phase = input_phase / across.phases, column_phase = input_phase % across.phases;
  const Index first = phase.weight_offset + untiled_tap * untiled.tap_pitch +
                      row_phase * down.axis.tap_pitch + column_phase * across.axis.tap_pitch;
  return {first, down.period * down.axis.tap_pitch, across.period * across.axis.tap_pitch,
          down.taps(row_phase), across.taps(column_phase)};
}

}  // namespace layerkit::conv::winograd
