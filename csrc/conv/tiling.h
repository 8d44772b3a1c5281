// How Winograd's method covers a correlation with tiles, and cuts them into tasks.
//
// Two axes are tiled. The third, the stacked one, is correlated directly: its taps join the input
// channels as the steps of each product, which makes products long enough to repay the transforms.
// A pile is the tiles of one sample and position along the whole stacked axis.
#pragma once

#include <numeric>

#include "conv/multiply.h"
#include "conv/schemes.h"

namespace layerkit::conv {

// A stride splits the inputs into `phases`, which count as further channels, with fewer taps each.
// A dilation spaces out the outputs of a tile, so that `spacing` tiles interleave.
struct TiledAxis {
  TiledAxis(const Line& line, Index points, Index tile_outputs)
      : line(line),
        points(points),
        tile_outputs(tile_outputs),
        spacing(line.dilation / std::gcd(line.stride, line.dilation)),
        period(line.stride * spacing / line.dilation),
        phases(std::min(period, line.taps)),
        tiles(std::min(spacing, line.outputs) * ceil_div(line.outputs, spacing * tile_outputs)) {}

  Index taps(Index phase) const { return ceil_div(line.taps - phase, period); }
  Index first_output(Index tile) const {
    const Index interleaved = std::min(spacing, line.outputs);
    return tile % interleaved + tile / interleaved * spacing * tile_outputs;
  }
  Index first_input(Index tile, Index phase) const {
    return line.origin + first_output(tile) * line.stride + phase * line.dilation;
  }
  Range real_outputs(Index tile) const {
    return inside(first_output(tile), spacing, tile_outputs, line.outputs);
  }
  Range real_inputs(Index tile, Index phase) const {
    return inside(first_input(tile, phase), spacing * line.stride, points, line.input_size);
  }
  Index input_pitch() const { return spacing * line.stride * line.input_pitch; }
  Index output_pitch() const { return spacing * line.output_pitch; }

  Line line;
  Index points, tile_outputs, spacing, period, phases, tiles;
};

// Some piles over part of the stacked axis. Its tiles are the rows of a product, plane by plane.
struct Bundle {
  Range piles, planes;

  Index rows() const { return piles.size() * planes.size(); }
};

class Tiling {
 public:
  // `axes` are the stacked one, and those down and across a tile.
  Tiling(const Phase& phase, const Scheme& scheme, std::array<size_t, 3> axes, Index most_rows)
      : phase(phase),
        scheme(&scheme),
        stack(phase.lines[axes[0]]),
        down(phase.lines[axes[1]], scheme.points[0], scheme.outputs(0)),
        across(phase.lines[axes[2]], scheme.points[1], scheme.outputs(1)),
        piles(phase.lines[0].outputs * down.tiles * across.tiles) {
    limit_rows(most_rows);
  }

  void limit_rows(Index most_rows) {
    // Neighbouring planes share inputs, and neighbouring piles share cache lines and pages.
    constexpr Index kTileRows = tile_rows(2);
    const Index wanted_piles = stack.taps > stack.stride ? kTileRows : most_rows;
    plane_cuts_ =
        ceil_div(stack.outputs, std::max<Index>(most_rows / std::min(wanted_piles, piles), 1));
    most_planes = ceil_div(stack.outputs, plane_cuts_);
    most_piles =
        std::min(piles, std::max(most_rows / most_planes / kTileRows, Index{1}) * kTileRows);
    window = Window(stack, most_planes);
  }

  bool fits() const { return down.taps(0) <= scheme->taps[0] && across.taps(0) <= scheme->taps[1]; }
  Index input_phases() const { return down.phases * across.phases; }
  Index most_rows() const { return most_piles * most_planes; }
  Index bundles() const { return ceil_div(piles, most_piles) * plane_cuts_; }

  Bundle bundle(Index index) const {
    const Index first = index / plane_cuts_ * most_piles;
    return {{first, std::min(first + most_piles, piles)},
            part_of(stack.outputs, plane_cuts_, index % plane_cuts_)};
  }

  // Which plane of the input a slot of the window holds, or -1 for padding.
  Index input_plane(const Bundle& bundle, Index slot) const {
    const Index plane = stack.origin + bundle.planes.first * stack.stride + window.input(slot);
    return plane >= 0 && plane < stack.input_size ? plane : -1;
  }

  // In the first plane.
  Patch input_patch(Index pile, Index input_phase) const {
    const auto [sample, row, column] = position(pile);
    const Index row_phase = input_phase / across.phases, column_phase = input_phase % across.phases;
    return {sample * phase.lines[0].input_pitch +
                down.first_input(row, row_phase) * down.line.input_pitch +
                across.first_input(column, column_phase) * across.line.input_pitch,
            down.input_pitch(), across.input_pitch(), down.real_inputs(row, row_phase),
            across.real_inputs(column, column_phase)};
  }

  Patch output_patch(Index pile) const {
    const auto [sample, row, column] = position(pile);
    return {phase.output_offset + sample * phase.lines[0].output_pitch +
                down.first_output(row) * down.line.output_pitch +
                across.first_output(column) * across.line.output_pitch,
            down.output_pitch(), across.output_pitch(), down.real_outputs(row),
            across.real_outputs(column)};
  }

  // Without the channels' lanes.
  TapPatch tap_patch(Index stacked_tap, Index input_phase) const {
    const Index row_phase = input_phase / across.phases, column_phase = input_phase % across.phases;
    return {{phase.weight_offset + stacked_tap * stack.tap_pitch + row_phase * down.line.tap_pitch +
                 column_phase * across.line.tap_pitch,
             0, 0},
            down.period * down.line.tap_pitch,
            across.period * across.line.tap_pitch,
            down.taps(row_phase),
            across.taps(column_phase)};
  }

  Phase phase;
  const Scheme* scheme;
  Line stack;
  TiledAxis down, across;
  Index piles, most_piles, most_planes;
  Window window;

 private:
  std::array<Index, 3> position(Index pile) const {
    return {pile / across.tiles / down.tiles, pile / across.tiles % down.tiles,
            pile % across.tiles};
  }

  Index plane_cuts_;
};

}  // namespace layerkit::conv
