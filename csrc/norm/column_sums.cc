// Sums down the columns of matrices: the moments and gradients of norms, and a bias's gradient.
// The matrix is an input's last two axes; any before them count samples, which are summed apart.
//
// These are bound by memory, so each entry is read once, and in order. A few rows at a time are
// added to float sums in the first-level cache. Blocks of rows are merged in double, and tasks in
// a fixed order: their number follows from the shape alone, so the threads do not change the
// result.
#include "activation/activation.h"
#include "elements.h"
#include "geometry.h"
#include "norm/folding.h"
#include "scratch.h"

namespace layerkit {
namespace {

constexpr Index kRowsAtOnce = 4, kBlockRows = 64, kMostTaskColumns = 512;
constexpr Index kLeastTaskFloats = 1 << 16, kMostSlices = 256;

using Doubles = double __attribute__((vector_size(kLanes * sizeof(double))));

LAYERKIT_INLINE Doubles widen(Vec value) { return __builtin_convertvector(value, Doubles); }
LAYERKIT_INLINE Vec keep(IntVec visible, Vec value) { return Vec(IntVec(value) & visible); }

// Reads an entry, and starts to fetch a later one: the hardware stops at the end of each page.
LAYERKIT_INLINE Vec stream(Elements array, Index at, Index lanes, Index ahead) {
  array.prefetch(at + ahead);
  return array.load(at, lanes);
}

struct Matrices {
  Matrices(const Call& call, size_t mask_index)
      : columns(call.inputs[0].shape.back()),
        samples(call.results[0].size() / columns),
        size(call.inputs[0].size() / samples),
        width(folded_width(columns, size)),
        ahead(kFetchAhead + kRowsAtOnce * width),
        mask(mask_index < call.inputs.size() ? call.inputs[mask_index].as<uint8_t>() : nullptr) {}

  LAYERKIT_INLINE IntVec visible(Index at, Index lanes) const {
    return mask ? load_flags(mask + at, lanes) : lane_numbers() < int32_t(lanes);
  }

  Index columns, samples, size, width, ahead;
  const uint8_t* mask;
};

// Some rows of a sample, from the entry `first`, up to a column of the folded row.
struct Block {
  Index sample, first, rows, end_column;
};

// The float sums of one vector of columns over a block. The terms may depend on the
// coefficients.
struct Partial {
  Vec centre, count, plain, weighted;
  // Of the map before an activation.
  Vec gain, shift;
};

struct Terms {
  Vec plain, weighted;
};

// A Reduction has `start(block, column, lanes)`, which sets the coefficients, `terms(at, lanes,
// partial)`, and a `Total<T>` that is made from a Partial and merged with others.
template <typename Reduction, typename Total>
LAYERKIT_INLINE void add_block(const Matrices& m, const Reduction& reduction, const Block& block,
                               Range vectors, Total* totals) {
  Partial partials[kMostTaskColumns / kLanes];
  const auto for_each_vector = [&](const auto& body) LAYERKIT_INLINE_LAMBDA {
    const Index end = std::min(vectors.end * kLanes, block.end_column);
    Index column = vectors.first * kLanes, index = 0;
    for (; column + kLanes <= end; column += kLanes) body(index++, column, kLanes);
    if (column < end) body(index, column, end - column);
  };
  const Index quick_rows = m.mask ? 0 : block.rows / kRowsAtOnce * kRowsAtOnce, width = m.width;
  for_each_vector([&](Index index, Index column, Index lanes) LAYERKIT_INLINE_LAMBDA {
    Partial& partial = partials[index];
    reduction.start(block, column, lanes, partial);
    partial.count = splat(quick_rows), partial.plain = partial.weighted = Vec{};
  });
  for (Index row = 0; row < quick_rows; row += kRowsAtOnce) {
    for_each_vector([&](Index index, Index column, Index lanes) LAYERKIT_INLINE_LAMBDA {
      Partial& partial = partials[index];
      const Index at = block.first + row * width + column;
      Terms sums = reduction.terms(at, lanes, partial);
      unrolled<kRowsAtOnce - 1>([&](auto step) LAYERKIT_INLINE_LAMBDA {
        const Terms terms = reduction.terms(at + (step + 1) * width, lanes, partial);
        sums = {sums.plain + terms.plain, sums.weighted + terms.weighted};
      });
      partial.plain += sums.plain;
      partial.weighted += sums.weighted;
    });
  }
  for (Index row = quick_rows; row < block.rows; ++row) {
    for_each_vector([&](Index index, Index column, Index lanes) LAYERKIT_INLINE_LAMBDA {
      Partial& partial = partials[index];
      const Index at = block.first + row * width + column;
      const Terms terms = reduction.terms(at, lanes, partial);
      const IntVec visible = m.visible(at, lanes);
      partial.count += keep(visible, splat(1));
      partial.plain += keep(visible, terms.plain);
      partial.weighted += keep(visible, terms.weighted);
    });
  }
  for_each_vector(
      [&](Index index, Index, Index) { totals[index].merge(Total::of(partials[index])); });
}

// Reduces each run of `group` columns. `finish(index, total)` takes the result for each column.
template <typename Reduction, typename Finish>
void reduce_columns(const Workers& workers, const Matrices& m, Index group,
                    const Reduction& reduction, const Finish& finish) {
  using Total = typename Reduction::template Total<Doubles>;
  const Index rows = m.size / m.width, leftover = m.size % m.width;
  const Index vectors = ceil_div(m.width, kLanes), strips = ceil_div(m.width, kMostTaskColumns);
  const Index slices =
      std::clamp<Index>(m.size / strips / kLeastTaskFloats, 1, ceil_div(kMostSlices, strips));

  const auto sum_part = [&](Index sample, Index slice, Index strip, Total* totals) {
    const Range own_rows = part_of(rows, slices, slice), own = part_of(vectors, strips, strip);
    // On the stack, so that no two threads write to one cache line.
    Total running[kMostTaskColumns / kLanes];
    std::fill_n(running, own.size(), Total{});
    const auto add = [&](Index row, Index count, Index end_column) {
      const Block block{sample, sample * m.size + row * m.width, count, end_column};
      add_block(m, reduction, block, own, running);
    };
    for (Index row = own_rows.first; row < own_rows.end; row += kBlockRows) {
      add(row, std::min(kBlockRows, own_rows.end - row), m.width);
    }
    if (slice + 1 == slices) add(rows, 1, leftover);
    std::copy_n(running, own.size(), totals + slice * vectors + own.first);
  };
  const auto finish_sample = [&](Index sample, Total* totals) {
    for (Index slice = 1; slice < slices; ++slice) {
      for (Index v = 0; v < vectors; ++v) totals[v].merge(totals[slice * vectors + v]);
    }
    for (Index first = 0; first < m.columns; first += group) {
      typename Reduction::template Total<double> result{};
      for (Index copy = first; copy < m.width; copy += m.columns) {
        for (Index at = copy; at < copy + group; ++at) {
          result.merge(totals[at / kLanes].lane(at % kLanes));
        }
      }
      for (Index at = first; at < first + group; ++at) finish(sample * m.columns + at, result);
    }
  };

  // Small samples go whole, several to a task.
  if (m.size < kLeastTaskFloats) {
    const Index tasks = ceil_div(m.samples, kLeastTaskFloats / std::max(m.size, m.width) + 1);
    std::vector<Total> totals(workers.count(tasks) * vectors);
    workers.parallel_for(tasks, [&](Index task, Index worker) {
      const Range own = part_of(m.samples, tasks, task);
      Total* own_totals = &totals[worker * vectors];
      for (Index sample = own.first; sample < own.end; ++sample) {
        for (Index strip = 0; strip < strips; ++strip) sum_part(sample, 0, strip, own_totals);
        finish_sample(sample, own_totals);
      }
    });
    return;
  }
  std::vector<Total> totals(m.samples * slices * vectors);
  const auto totals_of = [&](Index sample) { return &totals[sample * slices * vectors]; };
  const Index tasks = m.samples * slices * strips;
  workers.parallel_for(tasks, [&](Index task, Index) {
    const Index sample = task / strips / slices;
    sum_part(sample, task / strips % slices, task % strips, totals_of(sample));
  });
  for (Index sample = 0; sample < m.samples; ++sample) finish_sample(sample, totals_of(sample));
}

// Deviations are taken from one of the block's own entries. That entry's distance from the mean is
// part of the variance, so subtracting its square cancels no more than kBlockRows times the result.
struct Moments {
  Matrices m;
  Elements x;

  LAYERKIT_INLINE void start(const Block& block, Index column, Index lanes, Partial& own) const {
    own.centre = m.mask ? Vec{} : x.load(block.first + column, lanes);
    for (Index row = 0, at = block.first + column; m.mask && row < block.rows;
         ++row, at += m.width) {
      own.centre = m.visible(at, lanes) ? x.load(at, lanes) : own.centre;
    }
  }
  LAYERKIT_INLINE Terms terms(Index at, Index lanes, const Partial& own) const {
    const Vec deviation = stream(x, at, lanes, m.ahead) - own.centre;
    return {deviation, deviation * deviation};
  }

  template <typename T>
  struct Total {
    T count, mean, squares;

    static LAYERKIT_INLINE Total of(const Partial& sums) {
      const Vec offset = sums.count > 0 ? sums.plain / sums.count : Vec{};
      const Vec squares = sums.weighted - offset * sums.plain;
      return {widen(sums.count), widen(sums.centre) + widen(offset), widen(squares)};
    }
    // Chan et al. 1979. The tiny term keeps 0 / 0 away, and is lost on any other count.
    LAYERKIT_INLINE void merge(const Total& other) {
      const T share = other.count / (count + other.count + 1e-30), gap = other.mean - mean;
      squares += other.squares + gap * gap * count * share;
      mean += gap * share;
      count += other.count;
    }
    Total<double> lane(Index index) const { return {count[index], mean[index], squares[index]}; }
  };
};

struct ColumnSums {
  Index ahead;
  Elements x;

  LAYERKIT_INLINE void start(const Block&, Index, Index, Partial&) const {}
  LAYERKIT_INLINE Terms terms(Index at, Index lanes, const Partial&) const {
    return {stream(x, at, lanes, ahead), Vec{}};
  }

  template <typename T>
  struct Total {
    T plain, weighted;

    static LAYERKIT_INLINE Total of(const Partial& sums) {
      return {widen(sums.plain), widen(sums.weighted)};
    }
    LAYERKIT_INLINE void merge(const Total& other) {
      plain += other.plain;
      weighted += other.weighted;
    }
    Total<double> lane(Index index) const { return {plain[index], weighted[index]}; }
  };
};

// `dy` is the gradient of activation((x - centre) * gain + shift).
template <typename Function>
struct GradientSums : ColumnSums {
  Elements dy;
  Function activation;
  // For each sample, the centre and perhaps the other two, `width` apart.
  const Scratch<>& coefficients;
  Index width;

  LAYERKIT_INLINE void start(const Block& block, Index column, Index lanes, Partial& own) const {
    const float* centre = coefficients.part(block.sample) + column;
    own.centre = load(centre, lanes);
    own.gain = own.shift = Vec{};
    if constexpr (!std::is_same_v<Function, Identity>) {
      own.gain = load(centre + width, lanes), own.shift = load(centre + 2 * width, lanes);
    }
  }
  LAYERKIT_INLINE Terms terms(Index at, Index lanes, const Partial& own) const {
    const Vec deviation = stream(x, at, lanes, ahead) - own.centre;
    const Vec gradient =
        activation.backward(deviation * own.gain + own.shift, stream(dy, at, lanes, ahead));
    return {gradient, gradient * deviation};
  }
};

// The inputs are dy, x, so many coefficients, and perhaps a mask.
void sum_gradients(const Call& call, Index count, Activation activation) {
  const Matrices m(call, 2 + count);
  const Scratch coefficients(count * m.width, m.samples);
  for (Index sample = 0; sample < m.samples; ++sample) {
    for (Index which = 0; which < count; ++which) {
      fold(call.inputs[2 + which].as() + sample * m.columns, m.columns,
           coefficients.part(sample) + which * m.width, m.width);
    }
  }
  activation.visit([&](auto function) {
    const GradientSums<decltype(function)> sums{{m.ahead, Elements(call.inputs[1])},
                                                Elements(call.inputs[0]),
                                                function,
                                                coefficients,
                                                m.width};
    reduce_columns(call.workers, m, 1, sums, [&](Index index, const auto& total) {
      call.results[0].as()[index] = total.plain;
      call.results[1].as()[index] = total.weighted;
    });
  });
}

// x, [mask] -> mean, var. `group_size` neighbouring columns share their statistics.
void moments(const Call& call) {
  const Matrices m(call, 1);
  reduce_columns(call.workers, m, call.options.integer("group_size"),
                 Moments{m, Elements(call.inputs[0])}, [&](Index index, const auto& total) {
                   call.results[0].as()[index] = total.mean;
                   call.results[1].as()[index] = total.squares / std::max(total.count, 1.0);
                 });
}

// dy, x, mean, [mask] -> Σ dy, Σ dy (x - mean)
void gradient_sums(const Call& call) { sum_gradients(call, 1, {}); }

// dy, x, centre, gain, shift -> Σ dz, Σ dz (x - centre), where dz is dy through the activation
void activated_gradient_sums(const Call& call) {
  const Activation activation(call.options, "activation");
  if (activation.is_curve()) throw std::invalid_argument("the activation must be a ReLU, or none");
  sum_gradients(call, 3, activation);
}

// x -> Σ x
void column_sums(const Call& call) {
  const Matrices m(call, 1);
  reduce_columns(
      call.workers, m, 1, ColumnSums{m.ahead, Elements(call.inputs[0])},
      [&](Index index, const auto& total) { call.results[0].as()[index] = total.plain; });
}

LAYERKIT_KERNEL(moments, {"group_size"});
LAYERKIT_KERNEL(gradient_sums, {});
LAYERKIT_KERNEL(activated_gradient_sums, Activation::options("activation"));
LAYERKIT_KERNEL(column_sums, {});

}  // namespace
}  // namespace layerkit
