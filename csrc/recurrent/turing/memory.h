// Writing one sequence's memory, and the products that reading and addressing take of it.
//
// Each head makes passes of its own, since a memory of the usual size stays in L1 between them.
// docs/gradients.md has the formulas.
#pragma once

#include "recurrent/cells.h"
#include "recurrent/turing/runs.h"
#include "recurrent/turing/shape.h"

namespace layerkit::recurrent {

// As in layerkit/recurrent/turing/heads.py.
constexpr float kClip = 20, kNormEpsilon = 1e-6f, kLogEpsilon = 1e-12f;

LAYERKIT_INLINE Vec clipped(Vec x) {
  x = x < -kClip ? splat(-kClip) : x;
  return x > kClip ? splat(kClip) : x;
}

// At the bound itself, JAX passes on half of the gradient.
inline void retreat_through_clip(Index count, const float* raw, float* gradient) {
  const auto through = [](Vec x, Vec d_x) {
    const Vec size = x < 0 ? -x : x;
    return d_x * (size < kClip ? splat(1) : size == kClip ? splat(0.5f) : Vec{});
  };
  map(count, gradient, through, raw, gradient);
}

// A memory or its gradient, as the columns of a bank. `weights` have an entry for each row of the
// memory, and a `word` has one for each column.
struct Memory {
  Memory(const MemoryShape& shape, float* bank)
      : data(bank), rows(shape.rows), columns(shape.columns) {}

  // Calls term(column, row, entry's offset, floats left) for each vector, and gives the sum for
  // each vector of rows to finish(row, floats left, sum).
  template <typename Term, typename Finish>
  LAYERKIT_INLINE void sum_each_row(const Term& term, const Finish& finish) const {
    for_each_vector(rows, [&](Index row, Index left) LAYERKIT_INLINE_LAMBDA {
      Vec sum{};
      for (Index column = 0; column < columns; ++column) {
        sum += term(column, row, column * rows + row, left);
      }
      finish(row, left, sum);
    });
  }

  // The same, with the sum for each column in `word`.
  template <typename Term>
  LAYERKIT_INLINE void sum_each_column(const Term& term, float* word) const {
    for (Index column = 0; column < columns; ++column) {
      Vec sum{};
      for_each_vector(rows, [&](Index row, Index left) LAYERKIT_INLINE_LAMBDA {
        sum += term(column, row, column * rows + row, left);
      });
      word[column] = sum_lanes(sum);
    }
  }

  // word = Σ weights(i) M(i)
  void read(const float* weights, float* word) const {
    const auto term = [&](Index, Index row, Index at, Index left) LAYERKIT_INLINE_LAMBDA {
      return load(weights + row, left) * load(data + at, left);
    };
    sum_each_column(term, word);
  }

  // Adds to the gradients of the memory and of the weights.
  void retreat_through_read(const float* weights, const float* d_word, Memory d_memory,
                            float* d_weights) const {
    const auto term = [&](Index column, Index row, Index at, Index left) LAYERKIT_INLINE_LAMBDA {
      const Vec d_read = splat(d_word[column]);
      add_to(d_memory.data + at, load(weights + row, left) * d_read, left);
      return load(data + at, left) * d_read;
    };
    sum_each_row(term, [&](Index row, Index left, Vec sum) { add_to(d_weights + row, sum, left); });
  }

  // M(i) = function(source(i), weights(i), column), entry by entry. `source` may be this memory.
  template <typename Function>
  LAYERKIT_INLINE void assign(Memory source, const float* weights, const Function& function) const {
    for_each_vector(rows, [&](Index row, Index left) LAYERKIT_INLINE_LAMBDA {
      const Vec weight = load(weights + row, left);
      for (Index column = 0, at = row; column < columns; ++column, at += rows) {
        store(data + at, function(load(source.data + at, left), weight, column), left);
      }
    });
  }

  float* data;
  Index rows, columns;
};

// What the write heads do in one step of one sequence.
class Writing {
 public:
  // `edits` are as the controller gave them, and `words` has room for as many. `bank` holds the
  // heads' weights.
  Writing(const MemoryShape& shape, const float* edits, float* words, const float* bank)
      : shape_(shape), edits_(edits), words_(words), bank_(bank) {
    const Index columns = shape.columns;
    for (Index at = 0; at < shape.edits(); at += 2 * columns) {
      map(columns, words + at, [](Vec x) { return sigmoid(clipped(x)); }, edits + at);
      map(
          columns, words + at + columns, [](Vec x) { return tanh(clipped(x)); },
          edits + at + columns);
    }
  }

  // `after` may be the same memory.
  void apply(Memory before, Memory after) const {
    // The last head to erase is the first to add, so one head makes one pass.
    const float *to_erase = words_ + erase_at(0), *to_add = words_ + add_at(0);
    after.assign(erased(before, after, 0), bank_ + weights_at(0),
                 [&](Vec old, Vec weight, Index column) {
                   return old * (1 - weight * to_erase[column]) + weight * to_add[column];
                 });
    for (Index head = 1; head < shape_.writes; ++head) {
      const float* word = words_ + add_at(head);
      after.assign(after, bank_ + weights_at(head),
                   [&](Vec old, Vec weight, Index column) { return old + weight * word[column]; });
    }
  }

  // Takes `d_bank` back over `apply`. `spare` is overwritten. The bank at `needed_next` is fetched
  // on the way.
  void retreat(Memory before, float* d_bank, float* d_edits, Memory spare,
               const float* needed_next) const {
    const Memory d_memory(shape_, d_bank);
    for (Index head = 0; head < shape_.writes; ++head) {
      const float *weights = bank_ + weights_at(head), *to_erase = words_ + erase_at(head),
                  *to_add = words_ + add_at(head);
      float *d_weights = d_bank + weights_at(head), *d_erase = d_edits + erase_at(head),
            *d_add = d_edits + add_at(head);
      d_memory.read(weights, d_add);
      // This is what the head's factor multiplied. Dividing by that would fail where it is zero.
      const Memory rest = erased(before, spare, head);
      const auto term = [&](Index column, Index row, Index at, Index left) LAYERKIT_INLINE_LAMBDA {
        prefetch(needed_next, at);
        const Vec d_after = load(d_bank + at, left),
                  d_factor = d_after * load(rest.data + at, left);
        add_to(d_weights + row, to_add[column] * d_after - to_erase[column] * d_factor, left);
        return d_factor * load(weights + row, left);
      };
      d_memory.sum_each_column(term, d_erase);
      map(shape_.columns, d_add, [](Vec a, Vec d_a) { return d_a * (1 - a * a); }, to_add, d_add);
      map(
          shape_.columns, d_erase, [](Vec e, Vec d_e) { return d_e * e * (e - 1); }, to_erase,
          d_erase);
    }
    erased(d_memory, d_memory, shape_.writes);
    retreat_through_clip(shape_.edits(), edits_, d_edits);
  }

 private:
  Index weights_at(Index head) const { return shape_.weights_at(shape_.reads + head); }
  Index erase_at(Index head) const { return 2 * head * shape_.columns; }
  Index add_at(Index head) const { return erase_at(head) + shape_.columns; }

  // Returns `memory` after all heads but one have erased it, which is in `spare` if any did.
  Memory erased(Memory memory, Memory spare, Index left_out) const {
    for (Index head = 0; head < shape_.writes; ++head) {
      if (head == left_out) continue;
      const float* word = words_ + erase_at(head);
      spare.assign(memory, bank_ + weights_at(head), [&](Vec old, Vec weight, Index column) {
        return old * (1 - weight * word[column]);
      });
      memory = spare;
    }
    return memory;
  }

  const MemoryShape& shape_;
  const float *edits_, *words_, *bank_;
};

}  // namespace layerkit::recurrent
