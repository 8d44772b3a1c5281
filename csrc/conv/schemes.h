// The tile sizes that Winograd's method is compiled for, each with its five transforms.
#pragma once

#include "conv/correlation.h"

namespace layerkit::conv {

// A tile of voxels in an array. Only `rows` by `columns` of it exist; `offset` may lie outside.
struct Patch {
  Index offset, row_pitch, column_pitch;
  Range rows, columns;
};

// A tile of taps. `lanes` are those of the first.
struct TapPatch {
  WeightLanes lanes;
  Index row_pitch, column_pitch, rows, columns;
  // How far on the taps lie that will be wanted soon.
  Index ahead = 0;
};

// Transformed tiles keep their points `pitch` apart, and whole vectors of channels at each.
struct Scheme {
  // Down and across a tile.
  std::array<Index, 2> points, taps;

  void (*from_input)(const float* x, const Patch&, Index channels, float* tile, Index pitch);
  void (*from_output)(const float* dy, const Patch&, Index channels, float* tile, Index pitch);
  void (*to_output)(const float* tile, Index pitch, const float* bias, float* y, const Patch&,
                    Index channels);
  void (*from_weights)(const float* weights, const TapPatch&, float* tile, Index pitch);
  void (*to_weights)(const float* tile, Index pitch, float* weights, const TapPatch&);

  Index outputs(size_t axis) const { return points[axis] - taps[axis] + 1; }
  Index size() const { return points[0] * points[1]; }
};

const std::vector<Scheme>& schemes();

}  // namespace layerkit::conv
