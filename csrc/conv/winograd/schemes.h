// The tile sizes that Winograd's method is compiled for, each with its five transforms.
#pragma once

#include "conv/io.h"
#include "geometry.h"

namespace layerkit::conv::winograd {

// A tile of voxels in a volume. Only `rows` by `columns` of it exist; `offset` may lie outside.
struct VoxelTile {
  Index offset, row_pitch, column_pitch;
  Range rows, columns;
};

// A tile of taps. `lanes` are those of the first.
struct TapTile {
  WeightLanes lanes;
  Index row_pitch, column_pitch, rows, columns;
  // How far on the taps lie that will be wanted soon.
  Index ahead = 0;
};

// A transformed tile keeps its `points` `pitch` floats apart, with whole vectors of channels at
// each.
struct Scheme {
  // Down and across a tile.
  std::array<Index, 2> points, taps;

  void (*from_input)(VoxelReader, const VoxelTile&, Index channels, float* points, Index pitch);
  void (*from_weights)(WeightReader, const TapTile&, float* points, Index pitch);
  void (*to_output)(const float* points, Index pitch, VoxelWriter, const VoxelTile&,
                    Index channels);
  // For the kernel gradient.
  void (*from_output)(VoxelReader, const VoxelTile&, Index channels, float* points, Index pitch);
  void (*to_weights)(const float* points, Index pitch, WeightWriter, const TapTile&);

  Index outputs(size_t axis) const { return points[axis] - taps[axis] + 1; }
  Index size() const { return points[0] * points[1]; }
};

const std::vector<Scheme>& schemes();

}  // namespace layerkit::conv::winograd
