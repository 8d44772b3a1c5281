// The RNN, the LSTM and the GRU over a batch of sequences.
//
// Loop order: blocks of rounds (packed_sequences.h); in each, one product for the inputs of all its
// steps, and then round by round the hidden product and the gates. Blocks keep the projected inputs
// in cache and the scratch memory independent of the length. The gates are a pass of their own over
// sums that are still in L1: inside the register tile (product.cc) their long chains of dependent
// instructions would have nothing to overlap with.
#include "recurrent/layer.h"

namespace layerkit::recurrent {
namespace {

// Inputs after x: the parts of the state, then of the initial state. Results: the parts of the last
// state, those shown at every step, and when training the saved states and gates.
template <typename Cell>
class Forward : public Layer {
 public:
  explicit Forward(const Call& call) : Layer(call) {
    const Tensor *input = &call.inputs[2], *result = call.results.data();
    first_state_ = take<kParts>(input);
    initial_state_ = take<kParts>(input);
    last_state_ = take<kParts>(result);
    shown_ = take<kParts>(result, all_parts ? kParts : 1);
    saves_ = result != call.results.data() + call.results.size();
    if (saves_) saved_ = take<kSaved>(result);
  }

  void run(Team& team) {
    pack_weights(team);
    for (Index rank = 0; rank < batch; ++rank) {
      const bool restarts = rank < packed.active(0) && packed.step(rank).flags & kRestart;
      load_state(restarts ? initial_state_ : first_state_, rank, {0, vectors});
    }
    for (const Range& rounds : blocks_) {
      project(team, packed.steps_of(rounds));
      share_steps(team, *this, packed.active(rounds.first), [&](Range ranks, const auto& phase) {
        for (Index round = rounds.first; round < rounds.end; ++round) {
          const Range active{ranks.first, std::min(ranks.end, packed.active(round))};
          if (active.size() > 0) run_round(round, packed.start(rounds.first), active, phase);
        }
      });
    }
    team.for_each(batch, [&](Index rank, Index) { finish_sequence(rank); });
  }

 private:
  static constexpr int kGates = Cell::kGates, kParts = Cell::kParts;
  static constexpr int kSavedGates = Cell::kSavedGates, kSaved = kParts + kSavedGates;
  using Parts = std::array<float*, kParts>;

  void pack_weights(Team& team) {
    copy_padded(bias_.data, bias(), size, kGates);
    copy_padded(extras_.data, extras(), size, std::min(kGates, kExtras));
    const auto pack = [&](Strips to, const float* kernel, Index depth) {
      // Few rows at a time: a power of two apart, more would evict each other from L1.
      constexpr Index kRows = 4;
      for_each_rows(team, depth, [&](Range rows, Index) {
        for (Index first = rows.first; first < rows.end; first += kRows) {
          for (Index gate = 0, strip = 0; gate < kGates; ++gate) {
            for (Index unit = 0; unit < size; unit += kLanes, ++strip) {
              for (Index row = first; row < std::min(first + kRows, rows.end); ++row) {
                const float* from = kernel + (row * kGates + gate) * size + unit;
                store(to.at(row, strip), load(from, size - unit));
              }
            }
          }
        }
      });
    };
    pack(input_kernel_, input_kernel(), features);
    pack(hidden_kernel_, hidden_kernel(), size);
  }

  void project(Team& team, Range steps) {
    for_each_rows(team, steps.size(), [&](Range rows, Index member) {
      const Matrix inputs = gathered_.from(member * kTaskRows);
      for (Index row = rows.first; row < rows.end; ++row) {
        const Step& step = packed.step(steps.first + row);
        const float* source = x + batch_major(step.sequence, step.time) * features;
        copy_padded(inputs.row(row - rows.first), source, features);
      }
      multiply({rows.size(), features, kGates * vectors}, inputs, input_kernel_, {bias_.data},
               projected_.from(rows.first));
    });
  }

  template <typename Phase>
  void run_round(Index round, Index block_start, Range ranks, const Phase& phase) {
    const Matrix hidden = state_.from(0, (kParts - 1) * vectors);
    const Matrix projected = projected_.from(packed.start(round) - block_start);
    if constexpr (Cell::kResetFirst) {
      phase([&](Range units) {
        recur(hidden, ranks, {0, 2}, units);
        apply_reset(projected, ranks, units);
      });
      phase([&](Range units) {
        recur(reset_hidden_, ranks, {2, 3}, units);
        advance(round, projected, ranks, units);
      });
    } else {
      phase([&](Range units) { recur(hidden, ranks, {0, kGates}, units); });
      phase([&](Range units) { advance(round, projected, ranks, units); });
    }
  }

  // The hidden kernel's product with `source`, for those units of those gates.
  void recur(Matrix source, Range ranks, Range gates, Range units) {
    const Index together = units.size() == vectors ? gates.size() : 1;
    const Matrix start{Cell::kHiddenBias ? extras_.data : nullptr};
    for (Index gate = gates.first; gate < gates.end; gate += together) {
      const Index strip = gate * vectors + units.first;
      multiply({ranks.size(), size, together * units.size()}, source.from(ranks.first),
               hidden_kernel_.from(0, strip), start.from(0, strip),
               recurrent_.from(ranks.first, strip));
    }
  }

  void apply_reset(Matrix projected, Range ranks, Range units) {
    for (Index rank = ranks.first; rank < ranks.end; ++rank) {
      for (Index unit = units.first * kLanes; unit < units.end * kLanes; unit += kLanes) {
        const Vec r = sigmoid(load(projected.row(rank) + unit) + load(recurrent_.row(rank) + unit));
        store(reset_hidden_.row(rank) + unit, r * load(state_.row(rank) + unit));
      }
    }
  }

  void advance(Index round, Matrix projected, Range ranks, Range units) {
    const Index pitch = vectors * kLanes;
    for (Index rank = ranks.first; rank < ranks.end; ++rank) {
      const Step& step = packed.step(packed.start(round) + rank);
      const Index shown_at = batch_major(step.sequence, step.time) * size;
      const Index saved_at = time_major(step.sequence, step.time) * size;
      for (Index unit = units.first * kLanes; unit < units.end * kLanes; unit += kLanes) {
        const auto save = [&](int index, Vec value) LAYERKIT_INLINE_LAMBDA {
          if (saves_) store(saved_[index] + saved_at + unit, value, size - unit);
        };
        auto state = load_each<kParts>(state_.row(rank) + unit, pitch);
        unrolled<kParts>([&](auto part) LAYERKIT_INLINE_LAMBDA { save(part, state[part]); });
        const auto gates =
            Cell::advance(state, load_each<kGates>(projected.row(rank) + unit, pitch),
                          load_each<kGates>(recurrent_.row(rank) + unit, pitch),
                          load_each<kExtras>(extras_.data + unit, pitch));
        unrolled<kSavedGates>([&](auto gate)
                                  LAYERKIT_INLINE_LAMBDA { save(kParts + gate, gates[gate]); });
        store_each(state_.row(rank) + unit, pitch, state);
        unrolled<kParts>([&](auto part) LAYERKIT_INLINE_LAMBDA {
          if (shown_[part]) store(shown_[part] + shown_at + unit, state[part], size - unit);
        });
      }
      const bool goes_on = rank < packed.active(round + 1);
      if (goes_on && packed.step(packed.start(round + 1) + rank).flags & kRestart) {
        load_state(initial_state_, rank, units);
      }
    }
  }

  void load_state(const Parts& source, Index rank, Range units) {
    const Index first = units.first * kLanes, count = std::min(units.end * kLanes, size) - first;
    for (int part = 0; part < kParts; ++part) {
      copy_padded(state_.from(rank, part * vectors).data + first,
                  source[part] + packed.sequence(rank) * size + first, count);
    }
  }

  // Writes the last state, and all that belongs to masked steps.
  void finish_sequence(Index rank) {
    const Index sequence = packed.sequence(rank);
    Parts kept = first_state_;
    for (int part = 0; part < kParts; ++part) {
      const float* last = state_.from(rank, part * vectors).data;
      std::copy_n(last, size, last_state_[part] + sequence * size);
      kept[part] += sequence * size;
    }
    if (packed.count(rank) == length) return;
    for (Index position = 0; position < length; ++position) {
      const Index time = packed.time_at(position);
      const bool is_valid = packed.is_valid(sequence, time);
      for (int part = 0; part < kParts; ++part) {
        if (!shown_[part]) continue;
        float* shown = shown_[part] + batch_major(sequence, time) * size;
        if (is_valid) {
          kept[part] = shown;
        } else if (holds) {
          std::copy_n(kept[part], size, shown);
        } else {
          std::fill_n(shown, size, 0.f);
        }
      }
      if (is_valid || !saves_) continue;
      for (float* saved : saved_) std::fill_n(saved + time_major(sequence, time) * size, size, 0.f);
    }
  }

  Parts first_state_, initial_state_, last_state_, shown_;
  bool saves_;
  std::array<float*, kSaved> saved_{};
  const std::vector<Range> blocks_ = packed.blocks(0, block_steps);
  const OwnedStrips input_kernel_{features, kGates * vectors};
  const OwnedStrips hidden_kernel_{size, kGates * vectors};
  const OwnedMatrix bias_{1, kGates * vectors}, extras_{1, kExtras * vectors};
  // One row for each step of a task, and of a block.
  const OwnedMatrix gathered_{threads * kTaskRows, feature_vectors};
  const OwnedMatrix projected_{block_steps, kGates * vectors};
  // One row for each rank.
  const OwnedMatrix state_{batch, kParts * vectors}, recurrent_{batch, kGates * vectors};
  const OwnedMatrix reset_hidden_{Cell::kResetFirst ? batch : 0, vectors};
};

void recurrent_forward(const Call& call) { run_for_cell<Forward>(call); }

LAYERKIT_KERNEL(recurrent_forward, layer_options());

}  // namespace
}  // namespace layerkit::recurrent
