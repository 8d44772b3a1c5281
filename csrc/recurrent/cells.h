// One step of each cell and its gradient, for one vector of hidden units.
// layerkit/recurrent/gradient.py has the formulas.
#pragma once

#include <array>
#include <utility>

#include "exponential.h"

namespace layerkit::recurrent {

// The vectors of a cell's fourth weight, which has one for each gate up to three: the peepholes, or
// the GRU's hidden bias.
constexpr int kExtras = 3;
using Extras = std::array<Vec, kExtras>;

// A cell has `kGates` sums for each unit, and `kParts` parts of state. The forward pass saves
// `kSavedGates` values of a step, beside the state that it started from. A step is `begin` and then
// `finish`, which holds its last tanh, so that the kernel can overlap their long chains.
template <bool kRectifies>
struct Rnn {
  static constexpr int kGates = 1, kParts = 1, kSavedGates = 1;
  static constexpr bool kPeepholes = false, kHiddenBias = false, kResetFirst = false;
  using State = std::array<Vec, kParts>;
  using Sums = std::array<Vec, kGates>;
  using Gates = std::array<Vec, kSavedGates>;

  static LAYERKIT_INLINE Gates begin(State&, const Sums& input, const Sums& recurrent,
                                     const Extras&) {
    return {input[0] + recurrent[0]};
  }

  static LAYERKIT_INLINE void finish(State& state, Gates& gates) {
    state[0] = gates[0] = kRectifies ? (gates[0] < 0 ? Vec{} : gates[0]) : tanh(gates[0]);
  }

  // Takes `d_state` back over the step, except for its path through the hidden kernel.
  static LAYERKIT_INLINE Sums retreat(State& d_state, const State&, const Gates& gates,
                                      const Extras&, Extras&) {
    const Vec output = gates[0], d_output = std::exchange(d_state[0], Vec{});
    return {kRectifies ? (output > 0 ? d_output : Vec{}) : d_output * (1.f - output * output)};
  }
};

template <bool kWithPeepholes>
struct Lstm {
  static constexpr int kGates = 4, kParts = 2, kSavedGates = 4;
  static constexpr bool kPeepholes = kWithPeepholes, kHiddenBias = false, kResetFirst = false;
  using State = std::array<Vec, kParts>;  // Cell, hidden.
  using Sums = std::array<Vec, kGates>;
  using Gates = std::array<Vec, kSavedGates>;

  static LAYERKIT_INLINE Gates begin(State& state, const Sums& input, const Sums& recurrent,
                                     const Extras& peepholes) {
    Vec& cell = state[0];
    const Vec i = sigmoid(peep(input[0] + recurrent[0], peepholes[0], cell));
    const Vec f = sigmoid(peep(input[1] + recurrent[1], peepholes[1], cell));
    const Vec g = tanh(input[2] + recurrent[2]);
    cell = f * cell + i * g;
    const Vec o = sigmoid(peep(input[3] + recurrent[3], peepholes[2], cell));
    return {i, f, g, o};
  }

  static LAYERKIT_INLINE void finish(State& state, Gates& gates) {
    state[1] = gates[3] * tanh(state[0]);
  }

  // As the RNN's. `d_extras` gets this step's terms of the peepholes' gradient.
  static LAYERKIT_INLINE Sums retreat(State& d_state, const State& start, const Gates& gates,
                                      const Extras& peepholes, Extras& d_extras) {
    const auto [i, f, g, o] = gates;
    const Vec cell = f * start[0] + i * g, squashed = tanh(cell);
    const Vec d_o = d_state[1] * squashed * o * (1.f - o);
    const Vec d_cell =
        peep(d_state[0] + d_state[1] * o * (1.f - squashed * squashed), peepholes[2], d_o);
    const Vec d_i = d_cell * g * i * (1.f - i), d_f = d_cell * start[0] * f * (1.f - f);
    d_state = {peep(peep(d_cell * f, peepholes[0], d_i), peepholes[1], d_f), Vec{}};
    d_extras = {d_i * start[0], d_f * start[0], d_o * cell};
    return {d_i, d_f, d_cell * i * (1.f - g * g), d_o};
  }

  static LAYERKIT_INLINE Vec peep(Vec total, Vec weight, Vec value) {
    return kPeepholes ? total + weight * value : total;
  }
};

template <bool kResetComesFirst>
struct Gru {
  static constexpr int kGates = 3, kParts = 1, kSavedGates = 4;
  static constexpr bool kPeepholes = false, kHiddenBias = true, kResetFirst = kResetComesFirst;
  using State = std::array<Vec, kParts>;
  using Sums = std::array<Vec, kGates>;
  using Gates = std::array<Vec, kSavedGates>;

  // `recurrent` includes the hidden bias.
  static LAYERKIT_INLINE Gates begin(State& state, const Sums& input, const Sums& recurrent,
                                     const Extras&) {
    const Vec r = sigmoid(input[0] + recurrent[0]), z = sigmoid(input[1] + recurrent[1]);
    const Vec sum = input[2] + (kResetFirst ? recurrent[2] : r * recurrent[2]);
    return {r, z, sum, kResetFirst ? r * state[0] : recurrent[2]};
  }

  static LAYERKIT_INLINE void finish(State& state, Gates& gates) {
    const Vec z = gates[1], n = gates[2] = tanh(gates[2]);
    state[0] = (1.f - z) * n + z * state[0];
  }

  // As the RNN's. `d_extras` is the gradient at the hidden kernel's product. If the reset comes
  // first, its gate's gradient is left for `retreat_through_reset`.
  static LAYERKIT_INLINE Sums retreat(State& d_state, const State& start, const Gates& gates,
                                      const Extras&, Extras& d_extras) {
    const auto [r, z, n, fourth] = gates;
    const Vec d_n = d_state[0] * (1.f - z) * (1.f - n * n);
    const Vec d_z = d_state[0] * (start[0] - n) * z * (1.f - z);
    const Vec d_r = kResetFirst ? Vec{} : d_n * fourth * r * (1.f - r);
    d_state[0] *= z;
    d_extras = {d_r, d_z, kResetFirst ? d_n : r * d_n};
    return {d_r, d_z, d_n};
  }

  // Given the gradient at r * h, adds to that of h, and returns that of the reset gate's sum.
  static LAYERKIT_INLINE Vec retreat_through_reset(Vec& d_hidden, Vec d_product, Vec hidden,
                                                   Vec r) {
    d_hidden += r * d_product;
    return d_product * hidden * r * (1.f - r);
  }
};

}  // namespace layerkit::recurrent
