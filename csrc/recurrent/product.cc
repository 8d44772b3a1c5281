// Loop order: blocks of depth, panels of b, tiles of rows, and microkernel.h. A panel's block
// stays near the core while the rows pass over it, and the first tiles prefetch the next panel,
// because a large hidden kernel comes from L3 at every step.
//
// Register tile: 4 rows by 3 vectors with 16 registers, 8 by 3 with AVX-512. Batches tend to be
// multiples of those heights. Fewer rows get wider panels, to keep enough sums in flight to cover
// the latency of a multiply-add. Every sum runs in the same order whatever its tile, so results do
// not depend on how rows or columns were shared among threads.
#include "recurrent/product.h"

#include "microkernel.h"

namespace layerkit::recurrent {
namespace {

// SSE has no fused multiply-add, and needs registers for the products.
constexpr int kSums = kRegisters == 32 ? 24 : kLanes == 4 ? 8 : 12;
constexpr int kWidestPanel = 8;
constexpr Index kDepthBlock = 256;

constexpr int panel_vectors(int rows) { return std::min(kSums / rows, kWidestPanel); }

struct Tile {
  Index depth;
  Matrix a;  // If transposed, one strip of it.
  Strips b;
  Matrix start, c;
  const float* ahead;
};

// The micro-kernel's operands. One turn of its loop reads a cache line of each strip of b.
template <bool kTransposed, bool kPrefetches>
struct StridedOperands {
  static constexpr int kUnroll = kLineFloats / kLanes;
  static constexpr Index kStepOfA = kTransposed ? kLanes : 1;

  LAYERKIT_INLINE Vec a(int row, int step) const {
    return splat(left[row * (kTransposed ? 1 : left_pitch) + step * kStepOfA]);
  }
  LAYERKIT_INLINE Vec b(int step, int vector) const {
    return load(right + vector * right_pitch + step * kLanes);
  }
  LAYERKIT_INLINE void advance(int steps) {
    left += steps * kStepOfA, right += steps * kLanes, ahead += steps * kLanes;
  }
  LAYERKIT_INLINE void prefetch() const {
    if constexpr (kPrefetches) __builtin_prefetch(ahead, 0, 2);
  }

  const float *left, *right, *ahead;
  Index left_pitch, right_pitch;
};

template <bool kTransposed, int kRows, int kVectors>
__attribute__((noinline)) void multiply_tile(const Tile& tile) {
  unrolled<kRows>([&](auto row) LAYERKIT_INLINE_LAMBDA {
    for (Index column = 0; column < kVectors * kLanes; column += kLineFloats) {
      __builtin_prefetch(tile.c.row(row) + column, 1);
    }
  });
  const StridedOperands<kTransposed, (!kTransposed && kRows > 2)> operands{
      tile.a.data, tile.b.data, tile.ahead, tile.a.pitch, tile.b.pitch};
  microkernel<kRows, kVectors>(
      operands, tile.depth, [&](Index row, const Vec* sums) LAYERKIT_INLINE_LAMBDA {
        const float* start = tile.start.from(row).data;
        float* c = tile.c.row(row);
        unrolled<kVectors>([&](auto v) LAYERKIT_INLINE_LAMBDA {
          store(c + v * kLanes, start ? sums[v] + load(start + v * kLanes) : sums[v]);
        });
      });
}

// The fewest parts of at most `most`, as equal as they can be: a small last tile would wait on the
// latency of its few sums.
class EvenParts {
 public:
  EvenParts(Index total, Index most) : count_(ceil_div(total, most)) {
    if (count_ > 0) least_ = total / count_, larger_ = total % count_;
  }

  template <typename Body>
  LAYERKIT_INLINE void for_each(const Body& body) const {
    for (Index part = 0, first = 0; part < count_; ++part) {
      const Index end = first + least_ + (part < larger_);
      body(Range{first, end});
      first = end;
    }
  }

 private:
  Index count_, least_ = 0, larger_ = 0;
};

}  // namespace

void multiply(ProductSize size, Matrix a, Strips b, Matrix start, Matrix c) {
  if (size.rows == 0) return;
  const Index widest = panel_vectors(std::min<Index>(size.rows, kTileRows));
  const EvenParts panels(size.vectors, widest), row_tiles(size.rows, kTileRows);
  // A depth of zero still writes `start`.
  for (Index k = 0; k < std::max<Index>(size.depth, 1); k += kDepthBlock, start = c) {
    const Index depth = std::min(kDepthBlock, size.depth - k);
    panels.for_each([&](Range panel) {
      const Strips next = panel.end < size.vectors ? b.from(k, panel.end) : b.from(k + depth, 0);
      Index tiles = 0;
      row_tiles.for_each([&](Range rows) {
        const Tile tile{depth,
                        {a.row(rows.first) + k, a.pitch},
                        b.from(k, panel.first),
                        start.from(rows.first, panel.first),
                        c.from(rows.first, panel.first),
                        tiles < widest ? next.at(0, tiles) : b.at(k, panel.first)};
        ++tiles;
        as_constant<1, kTileRows>(rows.size(), [&](auto height) {
          as_constant<1, panel_vectors(height)>(panel.size(), [&](auto width) {
            multiply_tile<false, decltype(height)::value, width>(tile);
          });
        });
      });
    });
  }
}

void accumulate_transposed(ProductSize size, Strips a, Strips b, Matrix c) {
  constexpr int kWidest = panel_vectors(kTileRows);
  EvenParts(size.depth, kDepthBlock).for_each([&](Range depth) {
    EvenParts(size.vectors, kWidest).for_each([&](Range panel) {
      for (Index row = 0; row < size.rows; row += kTileRows) {
        const Matrix sums = c.from(row, panel.first);
        const Matrix columns{a.at(depth.first, row / kLanes) + row % kLanes};
        const Tile tile{depth.size(), columns, b.from(depth.first, panel.first),
                        sums,         sums,    a.data};
        as_constant<1, kWidest>(panel.size(),
                                [&](auto width) { multiply_tile<true, kTileRows, width>(tile); });
      }
    });
  });
}

}  // namespace layerkit::recurrent
