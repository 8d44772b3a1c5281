// Winograd's transforms of one tile, with channels in the lanes.
//
// Pointers walk from point to point: 36 addresses computed ahead would not fit the registers.
#include "conv/winograd/schemes.h"

#include "conv/winograd/toom_cook.h"

namespace layerkit::conv::winograd {
namespace {

// Points are stored column by column, which is the order in which transform_tile gives them.
// Reading them row by row therefore sees the transposed tile.
template <typename Down, typename Across>
void to_points(const float* tile, Index row_pitch, Index column_pitch, Index vectors, float* points,
               Index pitch) {
  const Index next_row = row_pitch - (Across::kColumns - 1) * column_pitch;
  for (; vectors > 0; --vectors) {
    const float* from = advance(tile, kLanes);
    float* to = advance(points, kLanes);
    transform_tile<Down, Across>(
        [&](int, int column) LAYERKIT_INLINE_LAMBDA {
          return load(advance(from, column + 1 < Across::kColumns ? column_pitch : next_row));
        },
        [&](int, int, Vec value) LAYERKIT_INLINE_LAMBDA { store(advance(to, pitch), value); });
  }
}

template <typename Down, typename Across>
bool from_points(const float* points, Index pitch, Index vectors, float* tile, Index row_pitch,
                 Index column_pitch) {
  const Index next_row = row_pitch - (Across::kRows - 1) * column_pitch;
  bool is_finite = true;
  for (; vectors > 0; --vectors) {
    const float* from = advance(points, kLanes);
    float* to = advance(tile, kLanes);
    // A NaN or an infinity shows in the sum of all results. With a sum for each column first, no
    // addition waits for the one before.
    Vec sums[Across::kRows];
    transform_tile<Across, Down>(
        [&](int, int) LAYERKIT_INLINE_LAMBDA { return load(advance(from, pitch)); },
        [&](int column, int row, Vec value) LAYERKIT_INLINE_LAMBDA {
          store(advance(to, column + 1 < Across::kRows ? column_pitch : next_row), value);
          sums[column] = row == 0 ? value : sums[column] + value;
        });
    unrolled<Across::kRows - 1>([&](auto column)
                                    LAYERKIT_INLINE_LAMBDA { sums[0] += sums[column + 1]; });
    is_finite &= all_finite(sums[0]);
  }
  return is_finite;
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
          to_points<Numerators<kRows>, Numerators<kColumns>>,
          to_points<DownG, AcrossG>,
          from_points<Transposed<DownA>, Transposed<AcrossA>>,
          to_points<DownA, AcrossA>,
          from_points<Transposed<DownG>, Transposed<AcrossG>>};
}

}  // namespace

// More points would round too much for float32. The errors of two axes multiply.
const std::vector<Scheme>& schemes() {
  static const std::vector<Scheme> all{
      scheme<6, 3, 6, 3>(), scheme<5, 3, 5, 3>(), scheme<4, 3, 4, 3>(), scheme<5, 2, 5, 2>(),
      scheme<6, 4, 6, 4>(), scheme<6, 5, 6, 5>(), scheme<1, 1, 6, 3>(), scheme<1, 1, 4, 3>(),
      scheme<1, 1, 8, 3>(), scheme<1, 1, 8, 4>(), scheme<1, 1, 8, 5>(), scheme<1, 1, 8, 7>(),
      scheme<1, 1, 8, 2>(),
  };
  return all;
}

}  // namespace layerkit::conv::winograd
