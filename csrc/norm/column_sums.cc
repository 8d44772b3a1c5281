// Sums down the columns of matrices: the moments and gradients of norms, and a bias's gradient.
// The matrix is an input's last two axes; any before them count samples, which are summed apart.
//
// These are bound by memory. Rows go in blocks that stay in the first-level cache, so that the
// variance's second pass is free. Within a block one vector of columns at a time is summed, in
// float registers. Blocks are merged in double, and tasks in a fixed order: their number follows
// from the shape alone, so the result does not depend on the threads.
#include "geometry.h"
#include "norm/folding.h"
#include "scratch.h"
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
  // The sample, and the column of the first lane in a folded row.
  Index sample, column;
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

struct Matrices {
  explicit Matrices(const Call& call)
      : columns(call.inputs[0].shape.back()),
        samples(call.results[0].size() / columns),
        size(call.inputs[0].size() / samples),
        width(folded_width(columns, size)) {}

  Index columns, samples, size, width;
};

// Reduces each run of `group` columns to a Total<double>. `of_block` gives the Total<Doubles> of a
// Block, and Total::merge joins two. `finish(index, total)` takes the result for each column.
template <template <typename> class Total, typename OfBlock, typename Finish>
void reduce_columns(const Call& call, Index group, const uint8_t* mask, const OfBlock& of_block,
                    const Finish& finish) {
  const Matrices m(call);
  const Index rows = m.size / m.width, leftover = m.size % m.width;
  const Index vectors = ceil_div(m.width, kLanes), strips = ceil_div(m.width, kMostTaskColumns);
  const Index slices =
      std::clamp<Index>(m.size / strips / kLeastTaskFloats, 1, ceil_div(kMostSlices, strips));

  const auto sum_part = [&](Index sample, Index slice, Index strip, Total<Doubles>* total) {
    const Range own_rows = part_of(rows, slices, slice), own = part_of(vectors, strips, strip);
    // On the stack, so that no two threads write to one cache line.
    Total<Doubles> running[kMostTaskColumns / kLanes] = {};
    const auto add = [&](Index row, Index count, Index end_column) {
      for (Index vector = own.first; vector < own.end; ++vector) {
        const Index column = vector * kLanes, lanes = std::min(kLanes, end_column - column);
        if (lanes <= 0) break;
        const Index first = sample * m.size + row * m.width + column;
        running[vector - own.first].merge(
            of_block(Block{first, m.width, count, lanes, sample, column, mask}));
      }
    };
    for (Index row = own_rows.first; row < own_rows.end; row += kBlockRows) {
      add(row, std::min(kBlockRows, own_rows.end - row), m.width);
    }
    if (slice + 1 == slices) add(rows, 1, leftover);
    std::copy_n(running, own.size(), total + slice * vectors + own.first);
  };
  const auto finish_sample = [&](Index sample, Total<Doubles>* total) {
    for (Index slice = 1; slice < slices; ++slice) {
      for (Index v = 0; v < vectors; ++v) total[v].merge(total[slice * vectors + v]);
    }
    for (Index first = 0; first < m.columns; first += group) {
      Total<double> result{};
      for (Index copy = first; copy < m.width; copy += m.columns) {
        for (Index at = copy; at < copy + group; ++at) {
          result.merge(total[at / kLanes].lane(at % kLanes));
        }
      }
      for (Index at = first; at < first + group; ++at) finish(sample * m.columns + at, result);
    }
  };

  // Small samples go whole, several to a task.
  if (m.size < kLeastTaskFloats) {
    const Index tasks = ceil_div(m.samples, kLeastTaskFloats / std::max(m.size, m.width) + 1);
    std::vector<Total<Doubles>> totals(call.workers.count(tasks) * vectors);
    call.workers.parallel_for(tasks, [&](Index task, Index worker) {
      const Range own = part_of(m.samples, tasks, task);
      Total<Doubles>* total = &totals[worker * vectors];
      for (Index sample = own.first; sample < own.end; ++sample) {
        for (Index strip = 0; strip < strips; ++strip) sum_part(sample, 0, strip, total);
        finish_sample(sample, total);
      }
    });
    return;
  }
  std::vector<Total<Doubles>> totals(m.samples * slices * vectors);
  const auto totals_of = [&](Index sample) { return &totals[sample * slices * vectors]; };
  // Backwards: the op before this one left the end in the cache, and the next one wants the start.
  const Index tasks = m.samples * slices * strips;
  call.workers.parallel_for(tasks, [&](Index turn, Index) {
    const Index task = tasks - 1 - turn, sample = task / strips / slices;
    sum_part(sample, task / strips % slices, task % strips, totals_of(sample));
  });
  for (Index sample = 0; sample < m.samples; ++sample) finish_sample(sample, totals_of(sample));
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

// x, [mask] -> mean, var. The option is how many neighbouring columns share their statistics.
void moments(const Call& call) {
  const float* x = call.inputs[0].as();
  reduce_columns<Moments>(
      call, call.options[0], optional_mask(call, 1),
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
      [&](Index index, const Moments<double>& total) {
        call.results[0].as()[index] = total.mean;
        call.results[1].as()[index] = total.squares / std::max(total.count, 1.0);
      });
}

// dy, x, mean, [mask] -> Σ dy, Σ dy (x - mean)
void gradient_sums(const Call& call) {
  const float *dy = call.inputs[0].as(), *x = call.inputs[1].as();
  const Matrices m(call);
  const Scratch means(m.width, m.samples);
  for (Index sample = 0; sample < m.samples; ++sample) {
    fold(call.inputs[2].as() + sample * m.columns, m.columns, means.part(sample), m.width);
  }
  reduce_columns<Sums>(
      call, 1, optional_mask(call, 3),
      [&](const Block& block) LAYERKIT_INLINE_LAMBDA {
        const Vec mean = load(means.part(block.sample) + block.column, block.lanes);
        const Vec weighted = block.sum([&](Index at, Index n) LAYERKIT_INLINE_LAMBDA {
          return stream(dy + at, n, block.pitch) * (stream(x + at, n, block.pitch) - mean);
        });
        const Vec plain = block.sum([=](Index at, Index n) { return load(dy + at, n); });
        return Sums<Doubles>{widen(plain), widen(weighted)};
      },
      [&](Index index, const Sums<double>& total) {
        call.results[0].as()[index] = total.plain;
        call.results[1].as()[index] = total.weighted;
      });
}

// x -> Σ x
void column_sums(const Call& call) {
  const float* x = call.inputs[0].as();
  reduce_columns<Sums>(
      call, 1, nullptr,
      [=](const Block& block) LAYERKIT_INLINE_LAMBDA {
        const Vec sum =
            block.sum([&](Index at, Index n) { return stream(x + at, n, block.pitch); });
        return Sums<Doubles>{widen(sum), {}};
      },
      [&](Index index, const Sums<double>& total) { call.results[0].as()[index] = total.plain; });
}

LAYERKIT_KERNEL(moments);
LAYERKIT_KERNEL(gradient_sums);
LAYERKIT_KERNEL(column_sums);

}  // namespace
}  // namespace layerkit
