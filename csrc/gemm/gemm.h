// The one matrix product, of convolutions, recurrent layers and attention: c = start + a b.
//
// It multiplies all rows of A by one panel of B, which stays in the first-level cache. The rows are
// cut into register tiles (microkernel.h) of nearly equal height, since a low last tile would wait
// on the latency of its few sums. A `Source` says where the operands lie: indirect.h reads A
// through tables of offsets, and strided.h at fixed pitches.
#pragma once

#include "gemm/microkernel.h"

namespace layerkit {

// The sums of a register tile. The other registers hold a row of B and an entry of A.
constexpr int kTileSums = kRegisters > 16 ? 24 : 12;

// A matrix in row-major order. A `pitch` of 0 repeats one row.
struct Matrix {
  float* data = nullptr;
  Index pitch = 0;

  float* row(Index index) const { return data + index * pitch; }
  Matrix from(Index first_row, Index first_vector = 0) const {
    return {data ? row(first_row) + first_vector * kLanes : nullptr, pitch};
  }
};

// So many tiles of one height, from the row `first`.
template <int kRows, int kVectors, typename Source>
__attribute__((noinline)) void multiply_tiles(const Source& given, Index first, Index tiles,
                                              const Matrix& given_start, const Matrix& given_c) {
  Source source = given;
  const Matrix start = given_start, c = given_c;
  for (; tiles > 0; --tiles, first += kRows) {
    microkernel<kRows, kVectors>(
        source.template operands<kRows, kVectors>(first, c), source.step_count,
        [&](const Vec(&sums)[kRows][kVectors]) LAYERKIT_INLINE_LAMBDA {
          float* to = c.row(first);
          const auto store_rows = [&](const auto& with_start) LAYERKIT_INLINE_LAMBDA {
            unrolled<kRows>([&](auto row) LAYERKIT_INLINE_LAMBDA {
              float* const own = advance(to, c.pitch);
              unrolled<kVectors>([&](auto v) LAYERKIT_INLINE_LAMBDA {
                store(own + v * kLanes, with_start(sums[row][v], v));
              });
            });
          };
          if (!start.data) return store_rows([](Vec sum, int) { return sum; });
          const float *next = start.row(first), *from = nullptr;
          store_rows([&](Vec sum, int v) LAYERKIT_INLINE_LAMBDA {
            if (v == 0) from = advance(next, start.pitch);
            return sum + load(from + v * kLanes);
          });
        });
  }
}

// In tiles of at most kMostRows by kVectors. `start` may be `c` itself, one repeated row, or empty.
template <int kMostRows, int kVectors, typename Source>
LAYERKIT_INLINE void multiply_panel(const Source& source, Index rows, const Matrix& start,
                                    const Matrix& c) {
  if (rows == 0) return;
  const Index tiles = ceil_div(rows, kMostRows);
  Index height = kMostRows;
  while ((height - 1) * tiles >= rows) --height;
  const Index taller = rows - (height - 1) * tiles;
  const auto run = [&](Index own_height, Index first, Index count) {
    as_constant<1, kMostRows>(own_height, [&](auto constant) {
      multiply_tiles<constant, kVectors>(source, first, count, start, c);
    });
  };
  run(height, 0, taller);
  if (taller < tiles) run(height - 1, taller * height, tiles - taller);
}

}  // namespace layerkit
