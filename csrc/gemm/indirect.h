// The GEMM as both methods of convolution call it: indirectly (Dukhan 2019).
//
//   sums[row][column] = Σ over steps of a[rows[row] + steps[step]] * b[step][column]
//
// A is reached through two tables of offsets, so a sliding window needs no im2col copy. With voxels
// as rows and taps as steps this is a convolution; with the tables exchanged, its kernel gradient.
// B is packed into panels of one to four vectors of columns.
//
// A register tile is as tall as the
// registers allow beside one row of B and one value of A: 6 by 4 vectors with 32 registers, and 6
// by 2 with 16. It stops at 8 rows, whose pointers fill the general registers.
#pragma once

#include "gemm/gemm.h"
#include "gemm/prefetch_queue.h"

namespace layerkit {

constexpr int kMostPanelVectors = kRegisters > 16 ? 4 : 3;

// The height of the register tile for a panel of so many vectors.
constexpr int register_rows(int vectors) { return std::min(8, kTileSums / vectors); }

// The height that plans assume, before they know a panel's width.
constexpr Index kUsualRegisterRows = register_rows(2);

// How many panels so many vectors of columns are cut into. One vector alone is bound by its loads.
constexpr Index panel_count(Index vectors) {
  return kRegisters > 16 ? ceil_div(vectors, kMostPanelVectors) : std::max<Index>(vectors / 2, 1);
}

// pairs.h reads a table of rows in whole register tiles. The last row is repeated to fill them.
constexpr Index kRowSlack = 8;
inline void pad_rows(Index* rows, Index count) {
  std::fill_n(rows + count, kRowSlack, count > 0 ? rows[count - 1] : 0);
}

// Which table, if any, consists of pairs of consecutive offsets (pairs.h).
enum class Pairs { kNone, kOfSteps, kOfRows };

struct Gemm {
  const float* a;
  const Index* rows;
  Index row_count;
  const Index* steps;
  Index step_count;
  const float* b;
  // A few of its cache lines are fetched during each register tile.
  PrefetchQueue* queue;
  Pairs pairs = Pairs::kNone;
};

// The micro-kernel's operands for kRows rows, which are `spacing` apart in the table. With
// kLanewise an entry of A is a vector, and not one float.
template <int kRows, int kVectors, bool kLanewise>
struct IndirectOperands {
  static constexpr int kUnroll = 2;

  LAYERKIT_INLINE IndirectOperands(const Gemm& gemm, Index first_row, Index spacing = 1,
                                   Index steps_per_turn = kUnroll)
      : steps(gemm.steps),
        panel(gemm.b),
        lines(gemm.queue->take(gemm.step_count / steps_per_turn)) {
    unrolled<kRows>([&](auto row) LAYERKIT_INLINE_LAMBDA {
      const float* start = gemm.a + gemm.rows[first_row + row * spacing];
      // Or else the compiler may keep offsets, and add the base at every step.
      asm("" : "+r"(start));
      rows[row] = start;
    });
  }

  LAYERKIT_INLINE Vec a(int row, int step) const {
    return kLanewise ? load(rows[row] + steps[step]) : splat(rows[row][steps[step]]);
  }
  LAYERKIT_INLINE Vec b(int step, int vector) const {
    return load(panel + (step * kVectors + vector) * kLanes);
  }
  LAYERKIT_INLINE void advance(int count) { steps += count, panel += count * kVectors * kLanes; }
  LAYERKIT_INLINE void prefetch() {
    if (lines.first == lines.second) return;
    __builtin_prefetch(reinterpret_cast<const void*>(*lines.first++), 0, 2);
  }

  const float* rows[kRows];
  const Index* steps;
  const float* panel;
  std::pair<const PrefetchQueue::Entry*, const PrefetchQueue::Entry*> lines;
};

// Writes the product, or adds it, to so many vectors in each row of `sums`.
void multiply_into(const Gemm& gemm, Index vectors, Matrix sums, bool add);
void multiply_lanewise_into(const Gemm& gemm, Index vectors, Matrix sums, bool add);

}  // namespace layerkit
