// The micro-kernel: the innermost loop of every matrix product, under gemm.h.
//
// It keeps a register tile of kRows by kVectors sums, and at each step of K adds the outer product
// of a column of A and a row of B. Where those lie is the business of its `Operands`:
//
//   static constexpr int kUnroll     how many steps make one turn of the loop
//   Vec a(int row, int step)         an entry of A, broadcast or not, so many steps from here
//   Vec b(int step, int vector)      a vector of B
//   void advance(int steps)
//   void prefetch()                  is called once in each turn
//
// Every sum runs in the order of K, whatever the shape of its tile.
#pragma once

#include "simd.h"

namespace layerkit {

template <int kVectors>
LAYERKIT_INLINE void multiply_add(Vec& sum, Vec a, Vec b) {
#if defined(__FMA__)
  // With every register taken, GCC's own choice of instruction reloads operands or spills sums.
  // One vector leaves room, and there the compiler can fold the load of `a` into the instruction.
  if constexpr (kVectors > 1) {
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return;
  }
#endif
  sum += a * b;
}

// The shorter side of the tile waits in registers while the longer one is read.
template <int kRows, int kVectors, typename Operands>
LAYERKIT_INLINE void add_outer_product(Vec (&sums)[kRows][kVectors], const Operands& operands,
                                       int step) {
  if constexpr (kVectors <= kRows) {
    Vec b[kVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) b[v] = operands.b(step, v);
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const Vec a = operands.a(row, step);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) multiply_add<kVectors>(sums[row][v], a, b[v]);
    }
  } else {
    Vec a[kRows];
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) a[row] = operands.a(row, step);
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      const Vec b = operands.b(step, v);
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) multiply_add<kVectors>(sums[row][v], a[row], b);
    }
  }
}

// Sums so many steps, and then calls finish(the tile's sums).
template <int kRows, int kVectors, typename Operands, typename Finish>
LAYERKIT_INLINE void microkernel(Operands operands, Index steps, const Finish& finish) {
  static_assert(kRows <= 8 && kVectors <= 8, "a loop that is not unrolled keeps sums in memory");
  Vec sums[kRows][kVectors] = {};
  for (; steps >= Operands::kUnroll; steps -= Operands::kUnroll) {
    operands.prefetch();
#pragma GCC unroll 8
    for (int step = 0; step < Operands::kUnroll; ++step) add_outer_product(sums, operands, step);
    operands.advance(Operands::kUnroll);
  }
  for (; steps > 0; --steps) {
    add_outer_product(sums, operands, 0);
    operands.advance(1);
  }
  finish(sums);
}

}  // namespace layerkit
