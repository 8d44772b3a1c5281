#include "conv/winograd/pack.h"

#include "gemm/indirect.h"

namespace layerkit::conv::winograd {
namespace {

// A transform takes whole tiles of whole vectors of floats. All else goes through a copy of so many
// floats, which stay in the first-level cache.
constexpr Index kCopiedFloats = 4096;
// Weights are copied a square's side at a time, since they may have to be transposed.
constexpr Index kCopiedTerms = kLanes;

struct TileCopy {
  static_assert(kCopiedFloats >= kMostPoints * kMostPanelVectors * kLanes);
  alignas(kCacheLineBytes) float data[kCopiedFloats];
};

// For each tap, a matrix of terms by the outputs of a panel.
struct WeightCopy {
  static constexpr Index kTapPitch = spread(kCopiedTerms * kMostPanelVectors * kLanes);
  alignas(kCacheLineBytes) float data[kMostTaps * kTapPitch];
};

VoxelGrid existing_part(const VoxelTile& tile) {
  return {tile.offset + tile.rows.first * tile.row_pitch + tile.columns.first * tile.column_pitch,
          tile.rows.size(), tile.row_pitch, tile.columns.size(), tile.column_pitch};
}

// Tiles of `rows` by `columns` voxels, side by side and `step` columns apart. Their points are
// `tile_pitch` apart.
struct TileRow {
  Index count, rows, columns, step, tile_pitch;
  // All of them, as one wide tile.
  VoxelTile voxels;

  Index width() const { return (count - 1) * step + columns; }
};

// The tiles share one copy, so that a fused op is not repeated where they overlap.
void pack_tiles(ToPoints transform, const TileRow& tiles, const VoxelReader& volume, Range channels,
                float* points, Index pitch) {
  const VoxelTile& voxels = tiles.voxels;
  const auto transform_each = [&](const float* from, Index row_pitch, Index column_pitch,
                                  Index vectors, float* to) {
    for (Index tile = 0; tile < tiles.count; ++tile) {
      transform(from + tile * tiles.step * column_pitch, row_pitch, column_pitch, vectors,
                to + tile * tiles.tile_pitch, pitch);
    }
  };
  const bool is_whole = voxels.rows.size() == tiles.rows && voxels.columns.size() == tiles.width();
  Index first = channels.first;
  if (const float* floats = volume.in_place(); floats && is_whole && channels.size() >= kLanes) {
    const Index vectors = channels.size() / kLanes;
    transform_each(floats + voxels.offset + first, voxels.row_pitch, voxels.column_pitch, vectors,
                   points);
    first += vectors * kLanes;
  }
  const Index most = kCopiedFloats / kLanes / (tiles.rows * tiles.width()) * kLanes;
  for (TileCopy copy; first < channels.end; first += most) {
    const Range own{first, std::min(first + most, channels.end)};
    const Index width = round_up(own.size(), kLanes), row_pitch = tiles.width() * width;
    for (Index row = 0; !is_whole && row < tiles.rows; ++row) {
      const bool exists = voxels.rows.first <= row && row < voxels.rows.end;
      const Range real = exists ? voxels.columns : Range{0, 0};
      zero_vectors(copy.data + row * row_pitch, real.first * width);
      zero_vectors(copy.data + row * row_pitch + real.end * width, row_pitch - real.end * width);
    }
    if (const VoxelGrid grid = existing_part(voxels); grid.rows > 0 && grid.columns > 0) {
      float* corner = copy.data + voxels.rows.first * row_pitch + voxels.columns.first * width;
      volume.read(grid, own, {corner, row_pitch, width});
    }
    transform_each(copy.data, row_pitch, width, width / kLanes, points + first - channels.first);
  }
}

// A voxel in a copy of narrow phases has room for the zeros that its last phase spills.
Index narrow_pitch(const InputLayout& layout) { return layout.tile_pitch + kLanes; }

// Calls body(TapTile, WeightMatrix at its first tap, first term in the block) for runs of up to
// `most` terms that differ in their input channel alone.
template <typename Body>
void for_each_run(const WeightBlock& block, Index most, const Body& body) {
  const Index inputs = block.panel.inputs.size(), phases = block.tiling.input_phases();
  const Channels& channels = block.channels;
  for (Index term = block.terms.first; term < block.terms.end;) {
    const Index input = term % inputs;
    const Index count = std::min({most, inputs - input, block.terms.end - term});
    const TapTile tile = block.tiling.tap_tile(term / inputs / phases, term / inputs % phases);
    body(tile,
         WeightMatrix{tile.offset + block.panel.weight_offset + input * channels.input_pitch, count,
                      channels.input_pitch, block.panel.outputs.size(), channels.output_pitch},
         term - block.terms.first);
    term += count;
  }
}

WeightMatrix at_tap(WeightMatrix matrix, const TapTile& tile, Index row, Index column) {
  matrix.offset += row * tile.row_pitch + column * tile.column_pitch;
  return matrix;
}

}  // namespace

void PackedInputs::pack(const VoxelReader& input, const TileBlock& block, Range channels,
                        Range some, Index part) const {
  const Scheme& scheme = *tiling_.scheme;
  const Index phases = tiling_.input_phases(), places = tiling_.packed_planes.length;
  // A copy holds two vectors of channels, or all.
  const Index voxels = kCopiedFloats / (layout_.has_narrow_phases
                                            ? narrow_pitch(layout_)
                                            : std::min(round_up(some.size(), kLanes), 2 * kLanes));
  const Index most_tiles = (voxels / scheme.points[0] - scheme.points[1]) / scheme.outputs(1) + 1;
  for (Index place = 0; place < places && some.first == channels.first; ++place) {
    if (tiling_.input_plane(block, place) >= 0) continue;
    for (Index point = 0; point < scheme.size(); ++point) {
      zero_vectors(values_.part(part) + place * layout_.plane_pitch + point * layout_.point_pitch,
                   block.tiles.size() * layout_.tile_pitch);
    }
  }
  for (Index first = block.tiles.first; first < block.tiles.end;) {
    const Index count = std::min({most_tiles, block.tiles.end - first, tiling_.neighbours(first)});
    float* packed = values_.part(part) + (first - block.tiles.first) * layout_.tile_pitch +
                    some.first - channels.first;
    if (layout_.has_narrow_phases) pack_narrow(input, block, {first, first + count}, some, packed);
    for (Index phase = 0; phase < phases && !layout_.has_narrow_phases; ++phase) {
      TileRow tiles{count,
                    scheme.points[0],
                    scheme.points[1],
                    scheme.outputs(1),
                    layout_.tile_pitch,
                    tiling_.input_tile(first, phase, count)};
      const Index offset = tiles.voxels.offset;
      for (Index place = 0; place < places; ++place) {
        const Index plane = tiling_.input_plane(block, place);
        if (plane < 0) continue;
        tiles.voxels.offset = offset + plane * tiling_.untiled.input_pitch;
        pack_tiles(scheme.from_input, tiles, input, some,
                   packed + place * layout_.plane_pitch + phase * layout_.phase_pitch,
                   layout_.point_pitch);
      }
    }
    first += count;
  }
}

// The phases of neighbouring tiles are copied side by side, and then transformed as one.
void PackedInputs::pack_narrow(const VoxelReader& input, const TileBlock& block, Range tiles,
                               Range channels, float* packed) const {
  const Scheme& scheme = *tiling_.scheme;
  const Index pitch = narrow_pitch(layout_), step = scheme.outputs(1) * pitch;
  const Index row_pitch = (tiles.size() - 1) * step + scheme.points[1] * pitch;
  VoxelTile phases[2 * kLanes];
  for (Index phase = 0; phase < tiling_.input_phases(); ++phase) {
    phases[phase] = tiling_.input_tile(tiles.first, phase, tiles.size());
  }
  // Every plane has its padding in the same places.
  TileCopy copy;
  zero_vectors(copy.data, scheme.points[0] * row_pitch);
  for (Index place = 0; place < tiling_.packed_planes.length; ++place) {
    const Index plane = tiling_.input_plane(block, place);
    if (plane < 0) continue;
    for (Index phase = 0; phase < tiling_.input_phases(); ++phase) {
      const VoxelTile& voxels = phases[phase];
      VoxelGrid grid = existing_part(voxels);
      if (grid.rows <= 0 || grid.columns <= 0) continue;
      grid.offset += plane * tiling_.untiled.input_pitch;
      float* corner = copy.data + voxels.rows.first * row_pitch + voxels.columns.first * pitch;
      input.read(grid, channels, {corner + phase * layout_.phase_pitch, row_pitch, pitch});
    }
    for (Index tile = 0; tile < tiles.size(); ++tile) {
      scheme.from_input(copy.data + tile * step, row_pitch, pitch, layout_.tile_pitch / kLanes,
                        packed + place * layout_.plane_pitch + tile * layout_.tile_pitch,
                        layout_.point_pitch);
    }
  }
}

void PackedInputs::list_tiles(const TileBlock& block, Index* offsets) const {
  const Index planes = block.planes.size(), tiles = block.tiles.size();
  const Index plane_step = tiling_.packed_planes.output_step * layout_.plane_pitch;
  const Index tile_step = layout_.tile_pitch;
  for (Index plane = 0; plane < planes; ++plane) {
    for (Index tile = 0; tile < tiles; ++tile) *offsets++ = plane * plane_step + tile * tile_step;
  }
}

void PackedInputs::list_terms(Index channels, Index* offsets) const {
  const Index tap_step = tiling_.packed_planes.tap_step * layout_.plane_pitch;
  for (Index tap = 0; tap < tiling_.untiled.taps; ++tap) {
    for (Index phase = 0; phase < tiling_.input_phases(); ++phase) {
      const Index first = tap * tap_step + phase * layout_.phase_pitch;
      for (Index channel = 0; channel < channels; ++channel) *offsets++ = first + channel;
    }
  }
}

void pack_output_gradient(const Scheme& scheme, const VoxelReader& gradient, const VoxelTile& tile,
                          Range channels, float* points, Index pitch) {
  pack_tiles(scheme.from_output, {1, scheme.outputs(0), scheme.outputs(1), 0, 0, tile}, gradient,
             channels, points, pitch);
}

bool unpack_output(const Scheme& scheme, const float* points, Index pitch,
                   const VoxelWriter& output, const VoxelTile& tile, Range channels) {
  TileCopy copy;
  const Index width = round_up(channels.size(), kLanes), row_pitch = scheme.outputs(1) * width;
  const bool is_finite =
      scheme.to_output(points, pitch, width / kLanes, copy.data, row_pitch, width);
  output.write(existing_part(tile), channels, {copy.data, row_pitch, width});
  return is_finite;
}

void pack_weights(const WeightBlock& block, const WeightReader& weights, float* packed,
                  Index point_pitch) {
  const Scheme& scheme = *block.tiling.scheme;
  const Index vectors = block.panel.output_vectors(), width = vectors * kLanes;
  const Index row_pitch = scheme.taps[1] * WeightCopy::kTapPitch;
  WeightCopy copy;
  for_each_run(block, kCopiedTerms, [&](const TapTile& tile, WeightMatrix matrix, Index term) {
    for (Index row = 0; row < scheme.taps[0]; ++row) {
      for (Index column = 0; column < scheme.taps[1]; ++column) {
        float* to = copy.data + row * row_pitch + column * WeightCopy::kTapPitch;
        if (row < tile.rows && column < tile.columns) {
          weights.read(at_tap(matrix, tile, row, column), to, width);
        } else {
          zero_vectors(to, matrix.rows * width);
        }
      }
    }
    scheme.from_weights(copy.data, row_pitch, WeightCopy::kTapPitch, matrix.rows * vectors,
                        packed + term * width, point_pitch);
  });
}

bool unpack_weights(const WeightBlock& block, const float* sums, Index point_pitch,
                    const WeightWriter& weights) {
  const Scheme& scheme = *block.tiling.scheme;
  const Index vectors = block.panel.output_vectors(), width = vectors * kLanes;
  const Index row_pitch = scheme.taps[1] * WeightCopy::kTapPitch;
  WeightCopy copy;
  bool is_finite = true;
  for_each_run(block, kCopiedTerms, [&](const TapTile& tile, WeightMatrix matrix, Index term) {
    is_finite &= scheme.to_weights(sums + term * width, point_pitch, matrix.rows * vectors,
                                   copy.data, row_pitch, WeightCopy::kTapPitch);
    for (Index row = 0; row < tile.rows; ++row) {
      for (Index column = 0; column < tile.columns; ++column) {
        weights.write(at_tap(matrix, tile, row, column),
                      copy.data + row * row_pitch + column * WeightCopy::kTapPitch, width);
      }
    }
  });
  return is_finite;
}

template <typename Weights>
void enqueue_weights(const WeightBlock& block, const Weights& weights, PrefetchQueue& queue) {
  for_each_run(block, block.terms.size(), [&](const TapTile& tile, WeightMatrix matrix, Index) {
    for (Index row = 0; row < tile.rows; ++row) {
      for (Index column = 0; column < tile.columns; ++column) {
        queue.add_matrix(weights, at_tap(matrix, tile, row, column).offset, matrix.rows,
                         matrix.row_pitch, matrix.columns, matrix.column_pitch);
      }
    }
  });
}

template void enqueue_weights(const WeightBlock&, const WeightReader&, PrefetchQueue&);
template void enqueue_weights(const WeightBlock&, const WeightWriter&, PrefetchQueue&);

}  // namespace layerkit::conv::winograd
