// Winograd's transforms of one tile, with channels in the lanes.
//
// A tile that lies wholly inside its array takes a path without bounds. Pointers walk from point
// to point: 36 addresses computed ahead would not fit the registers.
#include "conv/winograd/schemes.h"

#include "conv/winograd/toom_cook.h"

namespace layerkit::conv::winograd {
namespace {

LAYERKIT_INLINE bool holds(const Range& range, Index index) {
  return range.first <= index && index < range.end;
}

LAYERKIT_INLINE bool is_whole(const VoxelTile& tile, Index rows, Index columns) {
  return tile.rows.size() == rows && tile.columns.size() == columns;
}

// Points are stored column by column, which is the order in which transform_tile gives them.
// Reading them row by row therefore sees the transposed tile.
template <typename Down, typename Across>
void from_voxels(VoxelReader volume, const VoxelTile& shared, Index channels, float* points,
                 Index pitch) {
  const VoxelTile tile = shared;
  const Index next_row = tile.row_pitch - (Across::kColumns - 1) * tile.column_pitch;
  const auto step_after = [&](Index column) LAYERKIT_INLINE_LAMBDA {
    return column + 1 < Across::kColumns ? tile.column_pitch : next_row;
  };
  for (Index channel = 0; channel < channels; channel += kLanes) {
    float* to = points + channel;
    const auto put = [&](int, int, Vec value)
                         LAYERKIT_INLINE_LAMBDA { store(advance(to, pitch), value); };
    if (is_whole(tile, Down::kColumns, Across::kColumns) && channel + kLanes <= channels) {
      VoxelReader from = volume.from_voxel(tile.offset).from_channel(channel);
      transform_tile<Down, Across>(
          [&](int, int column)
              LAYERKIT_INLINE_LAMBDA { return from.load_and_advance(step_after(column)); },
          put);
      continue;
    }
    const VoxelReader from = volume.from_channel(channel);
    Index at = tile.offset;
    transform_tile<Down, Across>(
        [&](int row, int column) LAYERKIT_INLINE_LAMBDA {
          const bool exists = holds(tile.rows, row) && holds(tile.columns, column);
          const Vec value = exists ? from.load(at, 0, channels - channel) : Vec{};
          at += step_after(column);
          return value;
        },
        put);
  }
}

template <typename Down, typename Across>
void to_output(const float* points, Index pitch, VoxelWriter output, const VoxelTile& shared,
               Index channels) {
  const VoxelTile tile = shared;
  for (Index channel = 0; channel < channels; channel += kLanes) {
    const float* from = points + channel;
    const auto get = [&](int, int) LAYERKIT_INLINE_LAMBDA { return load(advance(from, pitch)); };
    const VoxelWriter::Vector to = output.from_voxel(tile.offset).vector(channel);
    if (is_whole(tile, Down::kRows, Across::kRows) && channel + kLanes <= channels) {
      transform_tile<Across, Down>(get, [&](int column, int row, Vec sum) LAYERKIT_INLINE_LAMBDA {
        to.store(row * tile.row_pitch + column * tile.column_pitch, sum);
      });
      continue;
    }
    transform_tile<Across, Down>(get, [&](int column, int row, Vec sum) LAYERKIT_INLINE_LAMBDA {
      if (row >= tile.rows.end || column >= tile.columns.end) return;
      to.store(row * tile.row_pitch + column * tile.column_pitch, sum, channels - channel);
    });
  }
}

LAYERKIT_INLINE WeightLanes tap_of(const TapTile& tile, Index row, Index column) {
  WeightLanes lanes = tile.lanes;
  lanes.offset += row * tile.row_pitch + column * tile.column_pitch;
  return lanes;
}

template <typename Down, typename Across>
void from_weights(WeightReader weights, const TapTile& tile, float* points, Index pitch) {
  Vec taps[Down::kColumns][Across::kColumns];
  for (Index row = 0; row < Down::kColumns; ++row) {
    for (Index column = 0; column < Across::kColumns; ++column) {
      const bool exists = row < tile.rows && column < tile.columns;
      taps[row][column] = exists ? weights.load(tap_of(tile, row, column)) : Vec{};
      if (exists) weights.prefetch(tap_of(tile, row, column).offset + tile.ahead);
    }
  }
  transform_tile<Down, Across>(
      [&](int row, int column) LAYERKIT_INLINE_LAMBDA { return taps[row][column]; },
      [&](int, int, Vec value) LAYERKIT_INLINE_LAMBDA { store(advance(points, pitch), value); });
}

template <typename Down, typename Across>
void to_weights(const float* points, Index pitch, WeightWriter weights, const TapTile& tile) {
  Vec taps[Down::kRows][Across::kRows];
  transform_tile<Across, Down>(
      [&](int, int) LAYERKIT_INLINE_LAMBDA { return load(advance(points, pitch)); },
      [&](int column, int row, Vec value) LAYERKIT_INLINE_LAMBDA { taps[row][column] = value; });
  for (Index row = 0; row < tile.rows; ++row) {
    for (Index column = 0; column < tile.columns; ++column) {
      weights.store(tap_of(tile, row, column), taps[row][column]);
      weights.prefetch(tap_of(tile, row, column).offset + tile.ahead);
    }
  }
}

// So many points and taps down a tile, and then across it.
template <int kRows, int kRowTaps, int kColumns, int kColumnTaps>
Scheme scheme() {
  using DownA = Powers<kRows, kRows - kRowTaps + 1>;
  using AcrossA = Powers<kColumns, kColumns - kColumnTaps + 1>;
  using DownG = ScaledPowers<kRows, kRowTaps>;
  using AcrossG = ScaledPowers<kColumns, kColumnTaps>;
  return {{kRows, kColumns},
          {kRowTaps, kColumnTaps},
          from_voxels<Numerators<kRows>, Numerators<kColumns>>,
          from_weights<DownG, AcrossG>,
          to_output<Transposed<DownA>, Transposed<AcrossA>>,
          from_voxels<DownA, AcrossA>,
          to_weights<Transposed<DownG>, Transposed<AcrossG>>};
}

}  // namespace

// More than six points would round too much for float32.
const std::vector<Scheme>& schemes() {
  static const std::vector<Scheme> all{
      scheme<6, 3, 6, 3>(), scheme<5, 3, 5, 3>(), scheme<4, 3, 4, 3>(), scheme<5, 2, 5, 2>(),
      scheme<6, 4, 6, 4>(), scheme<6, 5, 6, 5>(), scheme<1, 1, 6, 3>(), scheme<1, 1, 4, 3>(),
  };
  return all;
}

}  // namespace layerkit::conv::winograd
