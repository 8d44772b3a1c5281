// Winograd's transforms of one tile, with channels in the lanes.
//
// A tile that lies wholly inside its array takes a path without bounds. Pointers walk from point
// to point: 36 addresses computed ahead would not fit the registers.
#include "conv/schemes.h"

#include "conv/toom_cook.h"

namespace layerkit::conv {
namespace {

template <typename Float>
LAYERKIT_INLINE Float* advance(Float*& pointer, Index pitch) {
  Float* const current = pointer;
  pointer += pitch;
  asm("" : "+r"(pointer));
  return current;
}

LAYERKIT_INLINE bool holds(const Range& range, Index index) {
  return range.first <= index && index < range.end;
}

LAYERKIT_INLINE bool is_whole(const Patch& patch, Index rows, Index columns) {
  return patch.rows.size() == rows && patch.columns.size() == columns;
}

// Points are stored column by column, which is the order in which transform_tile gives them.
// Reading them row by row therefore sees the transposed tile.
template <typename Down, typename Across>
void from_voxels(const float* array, const Patch& shared, Index channels, float* tile,
                 Index pitch) {
  const Patch patch = shared;
  const Index next_row = patch.row_pitch - (Across::kColumns - 1) * patch.column_pitch;
  for (Index channel = 0; channel < channels; channel += kLanes) {
    float* to = tile + channel;
    const auto put = [&](auto, auto, Vec value)
                         LAYERKIT_INLINE_LAMBDA { store(advance(to, pitch), value); };
    if (is_whole(patch, Down::kColumns, Across::kColumns) && channel + kLanes <= channels) {
      const float* from = array + patch.offset + channel;
      transform_tile<Down, Across>(
          [&](auto, auto column) LAYERKIT_INLINE_LAMBDA {
            return load(
                advance(from, column + 1 < Across::kColumns ? patch.column_pitch : next_row));
          },
          put);
      continue;
    }
    Index at = patch.offset + channel;
    transform_tile<Down, Across>(
        [&](auto row, auto column) LAYERKIT_INLINE_LAMBDA {
          const bool exists = holds(patch.rows, row) && holds(patch.columns, column);
          const Vec value = exists ? load(array + at, channels - channel) : Vec{};
          at += column + 1 < Across::kColumns ? patch.column_pitch : next_row;
          return value;
        },
        put);
  }
}

template <typename Down, typename Across>
void to_output(const float* tile, Index pitch, const float* bias, float* y, const Patch& shared,
               Index channels) {
  const Patch patch = shared;
  for (Index channel = 0; channel < channels; channel += kLanes) {
    const float* from = tile + channel;
    const auto get = [&](auto, auto) LAYERKIT_INLINE_LAMBDA { return load(advance(from, pitch)); };
    const Vec shift = load(bias + channel, channels - channel);
    float* const to = y + patch.offset + channel;
    if (is_whole(patch, Down::kRows, Across::kRows) && channel + kLanes <= channels) {
      transform_tile<Across, Down>(
          get, [&](auto column, auto row, Vec value) LAYERKIT_INLINE_LAMBDA {
            store(to + row * patch.row_pitch + column * patch.column_pitch, value + shift);
          });
      continue;
    }
    transform_tile<Across, Down>(get, [&](auto column, auto row, Vec value) LAYERKIT_INLINE_LAMBDA {
      if (row >= patch.rows.end || column >= patch.columns.end) return;
      store(to + row * patch.row_pitch + column * patch.column_pitch, value + shift,
            channels - channel);
    });
  }
}

LAYERKIT_INLINE WeightLanes tap_of(const TapPatch& patch, Index row, Index column) {
  WeightLanes lanes = patch.lanes;
  lanes.offset += row * patch.row_pitch + column * patch.column_pitch;
  return lanes;
}

template <typename Down, typename Across>
void from_weights(const float* weights, const TapPatch& patch, float* tile, Index pitch) {
  Vec taps[Down::kColumns][Across::kColumns];
  for (Index row = 0; row < Down::kColumns; ++row) {
    for (Index column = 0; column < Across::kColumns; ++column) {
      const bool exists = row < patch.rows && column < patch.columns;
      taps[row][column] = exists ? tap_of(patch, row, column).read(weights) : Vec{};
      if (exists) prefetch(weights, tap_of(patch, row, column).offset + patch.ahead);
    }
  }
  transform_tile<Down, Across>(
      [&](auto row, auto column) LAYERKIT_INLINE_LAMBDA { return taps[row][column]; },
      [&](auto, auto, Vec value) LAYERKIT_INLINE_LAMBDA { store(advance(tile, pitch), value); });
}

template <typename Down, typename Across>
void to_weights(const float* tile, Index pitch, float* weights, const TapPatch& patch) {
  Vec taps[Down::kRows][Across::kRows];
  transform_tile<Across, Down>(
      [&](auto, auto) LAYERKIT_INLINE_LAMBDA { return load(advance(tile, pitch)); },
      [&](auto column, auto row, Vec value) LAYERKIT_INLINE_LAMBDA { taps[row][column] = value; });
  for (Index row = 0; row < patch.rows; ++row) {
    for (Index column = 0; column < patch.columns; ++column) {
      tap_of(patch, row, column).write(weights, taps[row][column]);
      prefetch(weights, tap_of(patch, row, column).offset + patch.ahead);
    }
  }
}

template <int kRows, int kRowTaps, int kColumns, int kColumnTaps>
Scheme scheme() {
  using DownA = Powers<kRows, kRows - kRowTaps + 1>;
  using AcrossA = Powers<kColumns, kColumns - kColumnTaps + 1>;
  using DownG = ScaledPowers<kRows, kRowTaps>;
  using AcrossG = ScaledPowers<kColumns, kColumnTaps>;
  return {{kRows, kColumns},
          {kRowTaps, kColumnTaps},
          from_voxels<Numerators<kRows>, Numerators<kColumns>>,
          from_voxels<DownA, AcrossA>,
          to_output<Transposed<DownA>, Transposed<AcrossA>>,
          from_weights<DownG, AcrossG>,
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

}  // namespace layerkit::conv
