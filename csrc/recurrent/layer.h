// What the forward and the backward kernel share: their arguments, and how threads share a step.
#pragma once

#include <exception>

#include "gemm/strided.h"
#include "recurrent/cells.h"
#include "recurrent/packed_sequences.h"
#include "recurrent/team.h"
#include "recurrent/turing/shape.h"
#include "recurrent/vectors.h"

namespace layerkit::recurrent {

// So many steps make a block: enough for efficient products, few enough to stay in cache.
constexpr Index kBlockSteps = 512;

// A task of a product over a block has at most so many rows.
constexpr Index kTaskRows = 64;

// Inputs start with the flags (*batch, T), x (*batch, T, F) and an array for each part of the
// state, and end with the cell's four weights. With the option `memory`, the cell is the controller
// of a Neural Turing Machine: the state's first part is then the bank, and the four weights of the
// heads come before the cell's. With the option `summed`, x holds the input's share of each gate,
// and the input kernel has no rows.
struct Layer {
  explicit Layer(const Call& call)
      : weights(&call.inputs[call.inputs.size() - 4]),
        memory(call.options),
        x(call.inputs[1].as()),
        batch(
            Tensor{nullptr, {call.inputs[0].shape.begin(), call.inputs[0].shape.end() - 1}}.size()),
        length(call.inputs[0].shape.back()),
        is_summed(call.options.flag("summed")),
        x_width(call.inputs[1].shape.back()),
        features(is_summed ? 0 : x_width),
        size(call.inputs[memory ? 3 : 2].shape.back()),
        fed_back(weights[1].shape[0]),
        feature_vectors(ceil_div(features, kLanes)),
        vectors(ceil_div(size, kLanes)),
        holds(call.options.flag("holds")),
        all_parts(call.options.flag("all_parts")),
        packed(call.inputs[0].as<uint8_t>(), batch, length, call.options.flag("reverse")),
        block_steps(std::min(std::max(kBlockSteps, batch), packed.start(packed.rounds()))) {
    // Waking a thread takes about as long as this many multiply-adds.
    constexpr Index kWorthAThread = 1 << 21;
    // An entry of a bank takes about as long as this many.
    constexpr Index kBankWork = 16;
    const Index step_work = weights[0].size() + weights[1].size() + kBankWork * memory.bank_size();
    const Index work = (packed.start(packed.rounds()) + 8) * step_work;
    threads = call.workers.count(1 + work / kWorthAThread);
  }

  const float* input_kernel() const { return weights[0].as(); }
  const float* hidden_kernel() const { return weights[1].as(); }
  const float* bias() const { return weights[2].as(); }
  const float* extras() const { return weights[3].as(); }
  const Tensor* head_weights() const { return weights - 4; }

  // Where a step lies in the arrays (*batch, T, ...) and in the saved ones (T, *batch, ...).
  Index batch_major(Index sequence, Index time) const { return sequence * length + time; }
  Index time_major(Index sequence, Index time) const { return time * batch + sequence; }

  const Tensor* weights;
  MemoryShape memory;
  const float* x;
  Index batch, length;
  bool is_summed;
  Index x_width, features, size;
  Index fed_back;  // The hidden kernel's rows: `size`, or none in a dense controller.
  // In scratch memory, x and each gate are padded to whole vectors.
  Index feature_vectors, vectors;
  bool holds;      // A masked step shows the state that it keeps, and not zeros.
  bool all_parts;  // Every part of the state is shown at every step, and not the hidden one alone.
  PackedSequences packed;
  Index block_steps, threads;
};

// Runs Kernel<Cell>(call) for the call's cell, named as in layerkit/recurrent/native.py.
template <template <typename> class Kernel>
void run_one_direction(const Call& call) {
  const auto run = [&](auto&& kernel) {
    Team::gather(call.workers, kernel.threads, [&](Team& team) { kernel.run(team); });
  };
  const std::string_view cell = call.options.choice(
      "cell", {"rnn_tanh", "rnn_relu", "lstm", "lstm_with_peepholes", "gru", "gru_reset_first"});
  if (cell == "rnn_tanh") return run(Kernel<Rnn<false>>(call));
  if (cell == "rnn_relu") return run(Kernel<Rnn<true>>(call));
  if (cell == "lstm") return run(Kernel<Lstm<false>>(call));
  if (cell == "lstm_with_peepholes") return run(Kernel<Lstm<true>>(call));
  if (cell == "gru") return run(Kernel<Gru<false>>(call));
  run(Kernel<Gru<true>>(call));
}

// With the option `both_directions`, the second half of the inputs and results is another call, in
// the other direction. Each gets half of the threads, which then need not meet at every step.
template <template <typename> class Kernel>
void run_for_cell(const Call& call) {
  if (!call.options.flag("both_directions")) return run_one_direction<Kernel>(call);
  std::exception_ptr errors[2];
  call.workers.parallel_for(2, [&](Index second, Index) {
    const auto half = [&](const std::vector<Tensor>& all) {
      const auto first = all.begin() + second * all.size() / 2;
      return std::vector<Tensor>(first, first + all.size() / 2);
    };
    try {
      const Options options = call.options.with("reverse", call.options.flag("reverse") != second);
      run_one_direction<Kernel>(
          {half(call.inputs), half(call.results), options, call.workers.shared_by(2)});
    } catch (...) {
      errors[second] = std::current_exception();
    }
  });
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

inline OptionNames layer_options() {
  return {"cell", "reverse", "holds", "all_parts", "memory", "summed", "both_directions"};
}

// Takes the next `kCount` arrays of a call.
template <int kCount>
std::array<float*, kCount> take(const Tensor*& next) {
  std::array<float*, kCount> arrays;
  for (float*& array : arrays) array = next++->as();
  return arrays;
}

// Takes the arrays of a call that show the state at every step, and returns one for each of its
// parts. Those that are left out are the first ones: the hidden state comes last.
inline std::vector<float*> take_shown(const Tensor*& next, const Layer& layer, Index parts) {
  std::vector<float*> arrays(parts);
  for (Index part = layer.all_parts ? 0 : parts - 1; part < parts; ++part)
    arrays[part] = next++->as();
  return arrays;
}

// Calls body(rows, member) for parts of `total` rows that are whole register tiles.
template <typename Body>
void for_each_rows(Team& team, Index total, const Body& body) {
  constexpr Index kGrain = kTileRows;
  const Index grains = ceil_div(total, kGrain);
  const Index tasks = std::min(grains, round_up(ceil_div(total, kTaskRows), team.size()));
  team.for_each(tasks, [&](Index task, Index member) {
    const Range part = part_of(grains, tasks, task);
    body(Range{part.first * kGrain, std::min(part.end * kGrain, total)}, member);
  });
}

// How many threads share the hidden units in a round of so many sequences. With one, they share the
// batch instead.
//
// If threads share the batch, they need no synchronisation within the block, but each reads the
// whole hidden kernel at every step. If they share the units, each reads only its part of it. That
// pays when the kernel is large and there are few sequences for each thread.
inline Index threads_by_units(const Team& team, const Layer& layer, Index active) {
  // One tile of rows hides the reading of the kernel, and two if that is larger than most caches.
  constexpr Index kWeightsInCache = 1 << 20;
  const Index enough_rows = (layer.weights[1].size() > kWeightsInCache ? 2 : 1) * kTileRows;
  // Meeting after a phase takes about as long as reading this many weights, on cores that do not
  // share their last cache.
  constexpr Index kWeightsPerMeeting = 1 << 16;
  const Index threads =
      std::min({team.size(), layer.weights[1].size() / kWeightsPerMeeting, layer.vectors});
  const bool pays =
      active < enough_rows * team.size() && threads >= std::min(team.size(), ceil_div(active, 4));
  return pays ? std::max<Index>(threads, 1) : 1;
}

// Calls steps(ranks, member, phase) to run a block's rounds for some ranks. That calls phase(body)
// for each part of a round that must finish before the next, and body(vectors) handles those hidden
// units.
template <typename Steps>
void share_steps(Team& team, const Layer& layer, Index active, const Steps& steps) {
  constexpr Index kMostRows = 64;
  if (const Index by_units = threads_by_units(team, layer, active); by_units > 1) {
    steps(Range{0, active}, Index{0}, [&](const auto& body) {
      team.for_each(by_units,
                    [&](Index task, Index) { body(part_of(layer.vectors, by_units, task)); });
    });
    return;
  }
  // Tiles of four rows are the quicker, but an idle thread loses more.
  const Index grain = std::clamp<Index>(active / team.size(), 1, 4);
  const Index grains = ceil_div(active, grain);
  const Index groups = std::min(grains, round_up(ceil_div(active, kMostRows), team.size()));
  team.for_each(groups, [&](Index group, Index member) {
    const Range part = part_of(grains, groups, group);
    steps(Range{part.first * grain, std::min(part.end * grain, active)}, member,
          [&](const auto& body) { body(Range{0, layer.vectors}); });
  });
}

}  // namespace layerkit::recurrent
