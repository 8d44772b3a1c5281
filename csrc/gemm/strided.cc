// Loop order: blocks of depth, panels of b, and gemm.h. A panel's block stays near the core while
// the rows pass over it, and the first tiles prefetch the next panel, because a large hidden kernel
// comes from L3 at every step.
//
// Register tile: 4 rows by 3 vectors with 16 registers, 8 by 3 with AVX-512. Batches tend to be
// multiples of those heights. Fewer rows get wider panels, to keep enough sums in flight to cover
// the latency of a multiply-add, and a narrow b gets taller tiles. Every sum runs in the same order
// whatever its tile, so results do not depend on how rows or columns were shared among threads.
#include "gemm/strided.h"

namespace layerkit {
namespace {

// SSE has no fused multiply-add, and needs registers for the products.
constexpr int kStridedSums = kRegisters == 16 && kLanes == 4 ? 8 : kTileSums;
constexpr int kLongestSide = 8;
constexpr Index kDepthBlock = 256;

// The other side of a tile.
constexpr int beside(int side) { return std::min(kStridedSums / side, kLongestSide); }

// One turn of the micro-kernel's loop reads a cache line of each strip of b.
template <bool kPrefetches>
struct StripOperands {
  static constexpr int kUnroll = kLineFloats / kLanes;

  LAYERKIT_INLINE Vec a(int row, int step) const { return splat(left[row * left_pitch + step]); }
  LAYERKIT_INLINE Vec b(int step, int vector) const {
    return load(right + vector * right_pitch + step * kLanes);
  }
  LAYERKIT_INLINE void advance(int steps) {
    left += steps, right += steps * kLanes, ahead += steps * kLanes;
  }
  LAYERKIT_INLINE void prefetch() const {
    if constexpr (kPrefetches) __builtin_prefetch(ahead, 0, 2);
  }

  const float *left, *right, *ahead;
  Index left_pitch, right_pitch;
};

template <int kRows, int kVectors>
LAYERKIT_INLINE void prefetch_tile(const Matrix& c, Index first_row) {
  unrolled<kRows>([&](auto row) LAYERKIT_INLINE_LAMBDA {
    for (Index column = 0; column < kVectors * kLanes; column += kLineFloats) {
      __builtin_prefetch(c.row(first_row + row) + column, 1);
    }
  });
}

struct StripSource {
  // Each of the first tiles fetches one strip of the next panel.
  template <int kRows, int kVectors>
  LAYERKIT_INLINE auto operands(Index first_row, const Matrix& c) {
    prefetch_tile<kRows, kVectors>(c, first_row);
    const float* ahead = tiles < kVectors ? next.at(0, tiles) : b.data;
    ++tiles;
    return StripOperands<(kRows > 2)>{a.row(first_row), b.data, ahead, a.pitch, b.pitch};
  }

  Index step_count;
  Matrix a;
  Strips b, next;
  Index tiles = 0;
};

// It is its own operands.
struct TransposedSource {
  static constexpr int kUnroll = 1;

  template <int kRows, int kVectors>
  LAYERKIT_INLINE TransposedSource operands(Index first_row, const Matrix& c) const {
    prefetch_tile<kRows, kVectors>(c, first_row);
    return {step_count, {left.data + first_row, left.pitch}, right, vector_pitch};
  }
  LAYERKIT_INLINE Vec a(int row, int) const { return splat(left.data[row]); }
  LAYERKIT_INLINE Vec b(int, int vector) const { return load(right.data + vector * vector_pitch); }
  LAYERKIT_INLINE void advance(int) { left.data += left.pitch, right.data += right.pitch; }
  LAYERKIT_INLINE void prefetch() const {}

  Index step_count;
  Matrix left, right;
  Index vector_pitch;
};

// The fewest parts of at most `most`, as equal as they can be.
template <typename Body>
LAYERKIT_INLINE void for_even_parts(Index total, Index most, const Body& body) {
  const Index count = ceil_div(total, most);
  if (count == 0) return;
  const Index least = total / count, larger = total % count;
  for (Index part = 0, first = 0; part < count; ++part) {
    const Index end = first + least + (part < larger);
    body(Range{first, end});
    first = end;
  }
}

}  // namespace

void multiply(ProductSize size, Matrix a, Strips b, Matrix start, Matrix c) {
  if (size.rows == 0) return;
  const Index widest = beside(std::min<Index>(size.rows, kTileRows));
  // A depth of zero still writes `start`.
  for (Index k = 0; k < std::max<Index>(size.depth, 1); k += kDepthBlock, start = c) {
    const Index depth = std::min(kDepthBlock, size.depth - k);
    for_even_parts(size.vectors, widest, [&](Range panel) {
      const Strips next = panel.end < size.vectors ? b.from(k, panel.end) : b.from(k + depth, 0);
      const StripSource source{depth, {a.data + k, a.pitch}, b.from(k, panel.first), next};
      as_constant<1, kLongestSide>(panel.size(), [&](auto width) {
        multiply_panel<beside(width), width>(source, size.rows, start.from(0, panel.first),
                                             c.from(0, panel.first));
      });
    });
  }
}

void accumulate_transposed(ProductSize size, Matrix a, Matrix b, Index vector_pitch, Matrix c) {
  for_even_parts(size.depth, kDepthBlock, [&](Range depth) {
    for_even_parts(size.vectors, beside(kTileRows), [&](Range panel) {
      const Matrix columns{b.row(depth.first) + panel.first * vector_pitch, b.pitch};
      const TransposedSource source{depth.size(), a.from(depth.first), columns, vector_pitch};
      const Matrix sums = c.from(0, panel.first);
      as_constant<1, beside(kTileRows)>(panel.size(), [&](auto width) {
        multiply_panel<kTileRows, width>(source, size.rows, sums, sums);
      });
    });
  });
}

void accumulate_transposed(ProductSize size, Strips a, Strips b, Matrix c) {
  for_even_parts(size.depth, kDepthBlock, [&](Range depth) {
    for (Index row = 0; row < size.rows; row += kLanes) {
      accumulate_transposed({kLanes, depth.size(), size.vectors},
                            {a.at(depth.first, row / kLanes), kLanes},
                            {b.at(depth.first, 0), kLanes}, b.pitch, c.from(row));
    }
  });
}

}  // namespace layerkit
