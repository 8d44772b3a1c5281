// Sums down the columns of a matrix: batch norm's moments and gradients, and a bias's gradient.
//
// These are bound by memory. Rows go in blocks that stay in the first-level cache, so that the
// variance's second pass is free. Within a block one vector of columns at a time is summed, in
// float registers. Blocks are merged in double, and tasks in a fixed order: their number follows
// from the shape alone, so the result does not depend on the threads.
#include <numeric>

#include "geometry.h"
#include "simd.h"

namespace layerkit {
namespace {

constexpr Index kBlockRows = 32, kMostTaskColumns = 128;
constexpr Index kLeastTaskFloats = 1 << 16, kMostSlices = 256;

using Doubles = double __attribute__((vector_size(kLanes * sizeof(double))));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

LAYERKIT_INLINE Doubles widen(Vec value) { return __builtin_convertvector(value, Doubles); }

// Reads an entry, and starts to fetch the one that a later block will want: the hardware stops at
// the end of each page.
LAYERKIT_INLINE Vec stream(const float* entry, Index lanes, Index pitch) {
  prefetch(entry, kBlockRows * pitch);
  return load(entry, lanes);
}

// One vector of columns over a few rows.
struct Block {
  Index first, pitch, rows, lanes;
  // The column of the first lane in a folded row.
  Index column;
  const uint8_t* mask;

  // Sums term(offset, lanes) over the visible entries, in two chains to hide the latency.
  template <typename Term>
  LAYERKIT_INLINE Vec sum(const Term& term) const {
    Vec even{}, odd{};
    Index row = 0;
    if (!mask && lanes == kLanes) {
      for (; row + 1 < rows; row += 2) {
        even += term(first + row * pitch, kLanes);
        odd += term(first + (row + 1) * pitch, kLanes);
      }
    }
    for (; row < rows; ++row) {
      const Index at = first + row * pitch;
      even += Vec(IntVec(term(at, lanes)) & visible(at));
    }
    return even + odd;
  }

  LAYERKIT_INLINE IntVec visible(Index at) const {
    Bytes bytes{};
    if (!mask) {
      std::memset(&bytes, 1, lanes);
    } else if (lanes == kLanes) {
      std::memcpy(&bytes, mask + at, kLanes);
    } else {
      std::memcpy(&bytes, mask + at, lanes);
    }
    return __builtin_convertvector(bytes, IntVec) != 0;
  }

  LAYERKIT_INLINE Vec count() const {
    if (!mask && lanes == kLanes) return splat(rows);
    return sum([](Index, Index) { return splat(1); });
  }
};

// Narrow rows are folded, several into one, so that they fill whole vectors.
Index folded_width(Index columns) {
  return columns < kMostTaskColumns ? std::lcm(columns, kLanes) : columns;
}

// Reduces each column to a Total<double>. `of_block` gives the Total<Doubles> of a Block, and
// Total::merge joins two. `finish(column, total)` takes the results.
template <template <typename> class Total, typename OfBlock, typename Finish>
void reduce_columns(const Workers& workers, const Tensor& matrix, const uint8_t* mask,
                    const OfBlock& of_block, const Finish& finish) {
  const Index columns = matrix.shape[1], width = folded_width(columns), size = matrix.size();
  const Index rows = size / width, leftover = size % width;
  const Index vectors = ceil_div(width, kLanes), strips = ceil_div(width, kMostTaskColumns);
  const Index slices =
      std::clamp<Index>(size / strips / kLeastTaskFloats, 1, ceil_div(kMostSlices, strips));
  std::vector<Total<Doubles>> totals(slices * vectors);

  workers.parallel_for(slices * strips, [&](Index task, Index) {
    const Index slice = task / strips;
    const Range own_rows = part_of(rows, slices, slice);
    const Range own_vectors = part_of(vectors, strips, task % strips);
    const auto add = [&](Index row, Index count, Index end_column) {
      for (Index vector = own_vectors.first; vector < own_vectors.end; ++vector) {
        const Index column = vector * kLanes, lanes = std::min(kLanes, end_column - column);
        if (lanes <= 0) break;
        const Block block{row * width + column, width, count, lanes, column, mask};
        totals[slice * vectors + vector].merge(of_block(block));
      }
    };
    for (Index row = own_rows.first; row < own_rows.end; row += kBlockRows) {
      add(row, std::min(kBlockRows, own_rows.end - row), width);
    }
    if (slice + 1 == slices) add(rows, 1, leftover);
  });

  for (Index slice = 1; slice < slices; ++slice) {
    for (Index v = 0; v < vectors; ++v) totals[v].merge(totals[slice * vectors + v]);
  }
  for (Index column = 0; column < columns; ++column) {
    Total<double> total{};
    for (Index copy = column; copy < width; copy += columns) {
      total.merge(totals[copy / kLanes].lane(copy % kLanes));
    }
    finish(column, total);
  }
}

template <typename T>
struct Moments {
  T count, mean, squares;

  // Chan et al. 1979. The tiny term keeps 0 / 0 away, and is lost on any other count.
  LAYERKIT_INLINE void merge(const Moments& other) {
    const T share = other.count / (count + other.count + 1e-30), gap = other.mean - mean;
    squares += other.squares + gap * gap * count * share;
    mean += gap * share;
    count += other.count;
  }
  Moments<double> lane(Index index) const { return {count[index], mean[index], squares[index]}; }
};

template <typename T>
struct Sums {
  T plain, weighted;

  LAYERKIT_INLINE void merge(const Sums& other) {
    plain += other.plain;
    weighted += other.weighted;
  }
  Sums<double> lane(Index index) const { return {plain[index], weighted[index]}; }
};

const uint8_t* optional_mask(const Call& call, size_t index) {
  return index < call.inputs.size() ? call.inputs[index].as<uint8_t>() : nullptr;
}

// x, [mask] -> mean, var
void moments(const Call& call) {
  const float* x = call.inputs[0].as();
  reduce_columns<Moments>(
      call.workers, call.inputs[0], optional_mask(call, 1),
      [=](const Block& block) LAYERKIT_INLINE_LAMBDA {
        const Vec count = block.count(), inverse = count > 0 ? 1 / count : Vec{};
        const Vec mean =
            block.sum([&](Index at, Index n) { return stream(x + at, n, block.pitch); }) * inverse;
        const Vec squares = block.sum([=](Index at, Index n) {
          const Vec deviation = load(x + at, n) - mean;
          return deviation * deviation;
        });
        return Moments<Doubles>{widen(count), widen(mean), widen(squares)};
      },
      [&](Index column, const Moments<double>& total) {
        call.results[0].as()[column] = total.mean;
        call.results[1].as()[column] = total.squares / std::max(total.count, 1.0);
      });
}

// dy, x, mean, [mask] -> Σ dy, Σ dy (x - mean)
void gradient_sums(const Call& call) {
  const float *dy = call.inputs[0].as(), *x = call.inputs[1].as();
  const Index columns = call.inputs[0].shape[1];
  std::vector<float> means(round_up(folded_width(columns), kLanes));
  for (size_t at = 0; at < means.size(); ++at) means[at] = call.inputs[2].as()[at % columns];
  reduce_columns<Sums>(
      call.workers, call.inputs[0], optional_mask(call, 3),
      [&](const Block& block) LAYERKIT_INLINE_LAMBDA {
        const Vec mean = load(&means[block.column]);
        const Vec weighted = block.sum([&](Index at, Index n) LAYERKIT_INLINE_LAMBDA {
          return stream(dy + at, n, block.pitch) * (stream(x + at, n, block.pitch) - mean);
        });
        const Vec plain = block.sum([=](Index at, Index n) { return load(dy + at, n); });
        return Sums<Doubles>{widen(plain), widen(weighted)};
      },
      [&](Index column, const Sums<double>& total) {
        call.results[0].as()[column] = total.plain;
        call.results[1].as()[column] = total.weighted;
      });
}

// x -> Σ x
void column_sums(const Call& call) {
  const float* x = call.inputs[0].as();
  reduce_columns<Sums>(
      call.workers, call.inputs[0], nullptr,
      [=](const Block& block) LAYERKIT_INLINE_LAMBDA {
        const Vec sum =
            block.sum([&](Index at, Index n) { return stream(x + at, n, block.pitch); });
        return Sums<Doubles>{widen(sum), {}};
      },
      [&](Index column, const Sums<double>& total) { call.results[0].as()[column] = total.plain; });
}

LAYERKIT_KERNEL(moments);
LAYERKIT_KERNEL(gradient_sums);
LAYERKIT_KERNEL(column_sums);

}  // namespace
}  // namespace layerkit
