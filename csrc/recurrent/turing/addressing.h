// How the heads of one sequence move in one step: by content, then interpolation, shift and
// sharpening. docs/gradients.md has the formulas.
#pragma once

#include "recurrent/turing/memory.h"

namespace layerkit::recurrent {

class Addressing {
 public:
  static Index workspace_size(const MemoryShape& shape) { return kRuns * pitch(shape); }

  Addressing(const MemoryShape& shape, Memory memory, float* workspace)
      : rows_(shape.rows), columns_(shape.columns), shifts_(shape.shifts), memory_(memory) {
    for (float** run : {&key_, &shift_, &inverse_norms_, &cosines_, &by_content_, &gated_,
                        &wrapped_, &shifted_, &logs_, &next_, &spare_}) {
      *run = std::exchange(workspace, workspace + pitch(shape));
    }
    const auto square = [&](Index, Index, Index at, Index left) LAYERKIT_INLINE_LAMBDA {
      const Vec entry = load(memory.data + at, left);
      return entry * entry;
    };
    memory.sum_each_row(square, [&](Index row, Index, Vec sum) {
      store(inverse_norms_ + row, inverse_root(sum + kNormEpsilon));
    });
  }

  // Returns a head's next weights, which last until the next call.
  const float* move(const float* controls, const float* previous) {
    interpret(controls);
    const auto term = [&](Index column, Index, Index at, Index left) LAYERKIT_INLINE_LAMBDA {
      return key_[column] * load(memory_.data + at, left);
    };
    memory_.sum_each_row(term, [&](Index row, Index, Vec product) {
      store(cosines_ + row, product * inverse_key_norm_ * load(inverse_norms_ + row));
    });
    // The clip bounds these logits, and those of the shift, so neither softmax can overflow.
    map(rows_, by_content_, [&](Vec cosine) { return exp(strength_ * cosine); }, cosines_);
    normalize(rows_, by_content_);
    map(
        rows_, gated_, [&](Vec found, Vec old) { return gate_ * found + (1 - gate_) * old; },
        by_content_, previous);
    rotate(gated_, shifted_, false);

    map(rows_, shifted_, [](Vec weight) { return weight + kLogEpsilon; }, shifted_);
    const float scale = 1 / largest(rows_, shifted_);
    map(rows_, logs_, [&](Vec weight) { return log2(weight * scale); }, shifted_);
    map(rows_, next_, [&](Vec logarithm) { return two_to_the(sharpness_ * logarithm); }, logs_);
    normalize(rows_, next_);
    return next_;
  }

  // Turns the gradient of a head's next weights into that of its previous ones, adds to that of the
  // memory, and writes that of the controls.
  void retreat(const float* controls, const float* previous, float* d_weights, Memory d_memory,
               float* d_controls) {
    move(controls, previous);
    float *d_key = d_controls + MemoryShape::kScalars, *d_shift = d_key + columns_;
    retreat_through_softmax(rows_, next_, d_weights);
    d_controls[kSharpness] = slopes_[kSharpness] * kLn2 * dot(rows_, d_weights, logs_);
    map(
        rows_, d_weights, [&](Vec d_logit, Vec weight) { return d_logit * sharpness_ / weight; },
        d_weights, shifted_);

    float* const d_gated = shifted_;
    rotate(d_weights, d_gated, true);
    for (Index tap = 0; tap < shifts_; ++tap) d_shift[tap] = dot(rows_, gated_, wrapped_ + tap);
    retreat_through_softmax(shifts_, shift_, d_shift);

    map(rows_, spare_, std::minus<>(), by_content_, previous);
    d_controls[kGate] = gate_ * (1 - gate_) * dot(rows_, d_gated, spare_);
    map(rows_, d_weights, [&](Vec gradient) { return (1 - gate_) * gradient; }, d_gated);

    retreat_through_content(d_gated, d_memory, d_controls);
    retreat_through_clip(d_shift + shifts_ - d_controls, controls, d_controls);
  }

 private:
  static constexpr Index kRuns = 11;
  enum { kStrength, kGate, kSharpness };

  static Index pitch(const MemoryShape& shape) {
    return round_up(std::max(shape.rows + shape.shifts, shape.columns), kLanes);
  }

  void interpret(const float* controls) {
    const Vec scalars = clipped(load(controls, MemoryShape::kScalars));
    const Vec softplus = kLn2 * log2(1 + exp(scalars));
    slopes_ = sigmoid(scalars);
    strength_ = softplus[kStrength], gate_ = slopes_[kGate], sharpness_ = 1 + softplus[kSharpness];
    controls += MemoryShape::kScalars;
    map(columns_, key_, [](Vec x) { return tanh(clipped(x)); }, controls);
    inverse_key_norm_ = 1 / __builtin_sqrtf(dot(columns_, key_, key_) + kNormEpsilon);
    map(shifts_, shift_, [](Vec x) { return exp(clipped(x)); }, controls + columns_);
    normalize(shifts_, shift_);
  }

  // The circular convolution with the shift, or its transpose. `wrapped_` keeps `weights`, with as
  // many more on either side as a head can move, which may be more than there are rows.
  void rotate(const float* weights, float* results, bool is_transposed) {
    const Index reach = shifts_ / 2;
    float* const middle = wrapped_ + reach;
    map(rows_, middle, [](Vec weight) { return weight; }, weights);
    for (Index beyond = 0; beyond < reach; ++beyond) {
      middle[-1 - beyond] = middle[rows_ - 1 - beyond];
      middle[rows_ + beyond] = middle[beyond];
    }
    for (Index at = 0; at < rows_; at += kLanes) {
      Vec sum{};
      for (Index tap = 0; tap < shifts_; ++tap) {
        const Index offset = is_transposed ? tap : shifts_ - 1 - tap;
        sum += shift_[tap] * load(wrapped_ + at + offset, rows_ - at);
      }
      store(results + at, sum, rows_ - at);
    }
  }

  // `gradient` is that of the gated weights, and is overwritten.
  void retreat_through_content(float* gradient, Memory d_memory, float* d_controls) {
    retreat_through_softmax(rows_, by_content_, gradient);
    const float d_strength = gate_ * dot(rows_, gradient, cosines_);
    d_controls[kStrength] = slopes_[kStrength] * d_strength;

    // A cosine is a product, times the inverse norms of its row and of the key.
    const float to_cosine = gate_ * strength_;
    const auto to_row = [&](Vec d_logit, Vec cosine, Vec inverse) {
      return to_cosine * d_logit * cosine * inverse * inverse;
    };
    map(rows_, spare_, to_row, gradient, cosines_, inverse_norms_);
    const auto to_product = [&](Vec d_logit, Vec inverse) {
      return to_cosine * d_logit * inverse_key_norm_ * inverse;
    };
    map(rows_, gradient, to_product, gradient, inverse_norms_);

    float* const d_key = d_controls + MemoryShape::kScalars;
    const auto term = [&](Index column, Index row, Index at, Index left) LAYERKIT_INLINE_LAMBDA {
      const Vec entry = load(memory_.data + at, left), d_product = load(gradient + row, left);
      add_to(d_memory.data + at, d_product * key_[column] - load(spare_ + row, left) * entry, left);
      return d_product * entry;
    };
    memory_.sum_each_column(term, d_key);
    const float along_key = strength_ * d_strength * inverse_key_norm_ * inverse_key_norm_;
    map(
        columns_, d_key, [&](Vec key, Vec d) { return (d - along_key * key) * (1 - key * key); },
        key_, d_key);
  }

  Index rows_, columns_, shifts_;
  Memory memory_;
  // What `move` found for the latest head. The sigmoids of the scalars are softplus's `slopes_`.
  float strength_, gate_, sharpness_, inverse_key_norm_;
  Vec slopes_;
  float *key_, *shift_, *inverse_norms_, *cosines_, *by_content_, *gated_, *wrapped_, *shifted_,
      *logs_, *next_, *spare_;
};

}  // namespace layerkit::recurrent
