// The inner loop of every convolution: a matrix product with a tile of sums in registers.
//
//   sums[row][column] += a[rows[row] + steps[step]] * b[step][column]
//
// `a` is reached through two tables of offsets, so a sliding window needs no unfolded copy. With
// voxels as rows and taps as steps this is a convolution; with the tables exchanged, its kernel
// gradient. `b` is packed into panels of one to three vectors of columns.
//
// Steps are innermost. A tile is as tall as the registers allow beside one row of `b` and one value
// of `a`: 6 by 2 vectors or 4 by 3 with 16 registers. It stops at 8 rows, whose pointers fill the
// general registers.
#pragma once

#include "conv/lookahead.h"
#include "geometry.h"
#include "simd.h"

namespace layerkit::conv {

constexpr int kMostPanelVectors = 3;

constexpr int tile_rows(int vectors) { return kRegisters > 16 || vectors == 1 ? 8 : 12 / vectors; }

// A multiple of every tile's height.
constexpr Index kRowMultiple = kRegisters > 16 ? 8 : 24;

// How many panels so many vectors of columns are cut into. One vector alone is bound by its loads.
constexpr Index panel_count(Index vectors) {
  return kRegisters > 16 ? ceil_div(vectors, 3) : std::max<Index>(vectors / 2, 1);
}

// A table of rows is read in whole tiles. Its last row is repeated to fill the last one.
constexpr Index kRowSlack = 8;
inline void pad_rows(Index* rows, Index count) {
  std::fill_n(rows + count, kRowSlack, count > 0 ? rows[count - 1] : 0);
}

// Which table, if any, consists of pairs of consecutive offsets.
enum class Pairs { kNone, kOfSteps, kOfRows };

struct Product {
  const float* a;
  const Index* rows;
  Index row_count;
  const Index* steps;
  Index step_count;
  const float* b;
  Lookahead* lookahead = nullptr;
  Pairs pairs = Pairs::kNone;
};

// finish(row, vector, sum) takes each sum, those of the repeated rows too. With kLanewise an entry
// of `a` is a vector, and not one float.
template <int kVectors, bool kLanewise, typename Finish>
__attribute__((noinline)) void multiply(const Product product, const Finish finish) {
  constexpr int kRows = tile_rows(kVectors);
  for (Index first = 0; first < product.row_count; first += kRows) {
    if (product.lookahead) product.lookahead->fetch_some();
    const float* a[kRows];
    Vec sums[kRows][kVectors];
    unrolled<kRows>([&](auto row) LAYERKIT_INLINE_LAMBDA {
      a[row] = product.a + product.rows[first + row];
      // Or else the compiler may keep offsets, and add the base at every step.
      asm("" : "+r"(a[row]));
      unrolled<kVectors>([&](auto v) LAYERKIT_INLINE_LAMBDA { sums[row][v] = Vec{}; });
    });
    const float* b = product.b;
    const Index* const end = product.steps + product.step_count;
#pragma GCC unroll 2
    for (const Index* step = product.steps; step != end; ++step, b += kVectors * kLanes) {
      const Index offset = *step;
      Vec columns[kVectors];
      unrolled<kVectors>([&](auto v) LAYERKIT_INLINE_LAMBDA { columns[v] = load(b + v * kLanes); });
      unrolled<kRows>([&](auto row) LAYERKIT_INLINE_LAMBDA {
        const Vec value = kLanewise ? load(a[row] + offset) : splat(a[row][offset]);
        unrolled<kVectors>([&](auto v)
                               LAYERKIT_INLINE_LAMBDA { sums[row][v] += value * columns[v]; });
      });
    }
    unrolled<kRows>([&](auto row) LAYERKIT_INLINE_LAMBDA {
      unrolled<kVectors>([&](auto v)
                             LAYERKIT_INLINE_LAMBDA { finish(first + row, v, sums[row][v]); });
    });
  }
}

// Writes the product, or adds it, to `sums`: a panel with room for the repeated rows.
void multiply_into(const Product& product, Index vectors, float* sums, bool add);
void multiply_lanewise_into(const Product& product, Index vectors, float* sums, bool add);

}  // namespace layerkit::conv
