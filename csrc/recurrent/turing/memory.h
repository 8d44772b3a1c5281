// Writing one sequence's memory, and the products that reading and addressing take of it.
//
// Each operation is a pass of its own, since a memory of the usual size stays in L1 between them.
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
class Memory {
 public:
  Memory(const MemoryShape& shape, float* data)
      : data_(data), rows_(shape.rows), columns_(shape.columns) {}

  float* data() const { return data_; }
  Index size() const { return rows_ * columns_; }

  // word = Σ weights(i) M(i)
  void read(const float* weights, float* word) const {
    for (Index column = 0; column < columns_; ++column) {
      word[column] = dot(rows_, data_ + column * rows_, weights);
    }
  }

  // totals(i) += sign word · M(i)
  void add_matches(const float* word, float* totals, float sign = 1) const {
    for_each_vector(rows_, [&](Index at, Index left) LAYERKIT_INLINE_LAMBDA {
      Vec sum{};
      for (Index column = 0; column < columns_; ++column) {
        sum += word[column] * load(data_ + column * rows_ + at, left);
      }
      store(totals + at, load(totals + at, left) + sign * sum, left);
    });
  }

  void inverse_norms(float* results) const {
    for_each_vector(rows_, [&](Index at, Index left) LAYERKIT_INLINE_LAMBDA {
      Vec sum{};
      for (Index column = 0; column < columns_; ++column) {
        const Vec entries = load(data_ + column * rows_ + at, left);
        sum += entries * entries;
      }
      store(results + at, inverse_root(sum + kNormEpsilon), left);
    });
  }

  // M(i) += weights(i) word
  void add(const float* weights, const float* word) const {
    update(weights, [&](Vec old, Vec weight, Index column, Index, Index)
                        LAYERKIT_INLINE_LAMBDA { return old + weight * word[column]; });
  }

  // M(i) *= 1 - weights(i) word
  void erase(const float* weights, const float* word) const {
    update(weights, [&](Vec old, Vec weight, Index column, Index, Index)
                        LAYERKIT_INLINE_LAMBDA { return old * (1 - weight * word[column]); });
  }

  // M(i) -= weights(i) other(i)
  void subtract(const float* weights, Memory other) const {
    update(weights, [&](Vec old, Vec weight, Index, Index at, Index left) LAYERKIT_INLINE_LAMBDA {
      return old - weight * load(other.data_ + at, left);
    });
  }

 private:
  template <typename Function>
  LAYERKIT_INLINE void update(const float* weights, const Function& function) const {
    for_each_vector(rows_, [&](Index first, Index left) LAYERKIT_INLINE_LAMBDA {
      const Vec weight = load(weights + first, left);
      for (Index column = 0, at = first; column < columns_; ++column, at += rows_) {
        store(data_ + at, function(load(data_ + at, left), weight, column, at, left), left);
      }
    });
  }

  float* data_;
  Index rows_, columns_;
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

  void apply(Memory memory) const {
    erase(memory);
    for (Index head = 0; head < shape_.writes; ++head) {
      memory.add(bank_ + weights_at(head), words_ + add_at(head));
    }
  }

  // Takes `d_bank` back over `apply`, which was given the memory `before`. `spare` is overwritten.
  void retreat(Memory before, float* d_bank, float* d_edits, Memory spare) const {
    const Memory d_memory(shape_, d_bank);
    for (Index head = 0; head < shape_.writes; ++head) {
      const float *weights = bank_ + weights_at(head), *to_erase = words_ + erase_at(head),
                  *to_add = words_ + add_at(head);
      float *d_weights = d_bank + weights_at(head), *d_erase = d_edits + erase_at(head),
            *d_add = d_edits + add_at(head);
      d_memory.read(weights, d_add);
      d_memory.add_matches(to_add, d_weights);
      map(shape_.columns, d_add, [](Vec a, Vec d_a) { return d_a * (1 - a * a); }, to_add, d_add);

      // This is the gradient at the head's factor. Dividing by that would fail where it is zero.
      map(spare.size(), spare.data(), std::multiplies<>(), d_memory.data(), before.data());
      erase(spare, head);
      spare.read(weights, d_erase);
      spare.add_matches(to_erase, d_weights, -1);
      map(
          shape_.columns, d_erase, [](Vec e, Vec d_e) { return d_e * e * (e - 1); }, to_erase,
          d_erase);
    }
    erase(d_memory);
    retreat_through_clip(shape_.edits(), edits_, d_edits);
  }

 private:
  Index weights_at(Index head) const { return shape_.weights_at(shape_.reads + head); }
  Index erase_at(Index head) const { return 2 * head * shape_.columns; }
  Index add_at(Index head) const { return erase_at(head) + shape_.columns; }

  void erase(Memory memory, Index left_out = -1) const {
    for (Index head = 0; head < shape_.writes; ++head) {
      if (head != left_out) memory.erase(bank_ + weights_at(head), words_ + erase_at(head));
    }
  }

  const MemoryShape& shape_;
  const float *edits_, *words_, *bank_;
};

}  // namespace layerkit::recurrent
