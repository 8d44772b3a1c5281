// The RNN, the LSTM and the GRU over a batch of sequences, alone or as an NTM's controller.
//
// Loop order: blocks of rounds (packed_sequences.h); in each, one product for the inputs of all its
// steps, and then round by round the hidden product and the gates. Blocks keep the projected inputs
// in cache and the scratch memory independent of the length. The gates are a pass of their own over
// sums that are still in L1: inside the register tile (gemm/strided.cc) their long chains of
// dependent instructions would have nothing to overlap with.
#include "recurrent/turing/heads.h"

namespace layerkit::recurrent {
namespace {

// Inputs after x: the parts of the state, then of the initial state. Results: the parts of the last
// state, those shown at every step, and when training the saved states, gates and `SavedHeads`.
template <typename Cell>
class Forward : public Layer {
 public:
  explicit Forward(const Call& call) : Layer(call) {
    const Index parts = kParts + bool(memory);
    const Tensor *first = &call.inputs[2], *last = call.results.data(), *result = last + parts;
    const std::vector<float*> shown = take_shown(result, *this, parts);
    std::copy(shown.end() - kParts, shown.end(), shown_.begin());
    all_saved_.assign(result, last + call.results.size());
    saves_ = !all_saved_.empty();
    const Tensor* const saved_bank = saves_ && memory ? result++ : nullptr;
    if (saves_) saved_ = take<kSaved>(result);
    if (memory) heads_.emplace(*this, SavedHeads(*this, saved_bank, result));
    for (Index part = 0; part < parts; ++part) {
      const Index of_cell = part - bool(memory);
      const Matrix rows = of_cell < 0 ? heads_->banks() : state_.from(0, of_cell * vectors);
      carries_.push_back({*this, first[part].shape.back(), rows, first[part].as(),
                          first[parts + part].as(), last[part].as(), shown[part]});
    }
  }

  void run(Team& team) {
    pack_weights(team);
    for (const Carry& carry : carries_) {
      for (Index rank = 0; rank < batch; ++rank) carry.start(rank);
    }
    for (const Range& rounds : blocks_) run_block(team, rounds);
    team.for_each(batch, [&](Index rank, Index) { finish_sequence(rank); });
  }

 private:
  static constexpr int kGates = Cell::kGates, kParts = Cell::kParts;
  static constexpr int kSavedGates = Cell::kSavedGates, kSaved = kParts + kSavedGates;
  using Parts = std::array<float*, kParts>;

  void pack_weights(Team& team) {
    copy_padded(bias_.data, bias(), size, kGates);
    copy_padded(extras_.data, extras(), size, std::min(kGates, kExtras));
    pack(team, input_kernel_, input_kernel(), features + memory.recalled(), size, kGates);
    pack(team, hidden_kernel_, hidden_kernel(), fed_back, size, kGates);
    if (heads_) heads_->prepare(team);
  }

  // Where each thread has sequences of its own, it also projects their inputs, into rows of its
  // own. Those then never pass from one core's cache to another's.
  void run_block(Team& team, Range rounds) {
    const Index active = packed.active(rounds.first);
    const Range steps = packed.steps_of(rounds);
    const bool are_own = active >= team.size() && threads_by_units(team, *this, active) == 1;
    if (!are_own) {
      for_each_rows(team, steps.size(), [&](Range rows, Index member) {
        for (Index row = rows.first; row < rows.end; ++row) {
          gather(packed.step(steps.first + row), member, rows.first, row);
        }
        project(member, rows);
      });
    }
    share_steps(team, *this, active, [&](Range ranks, Index member, const auto& phase) {
      Index row = are_own ? project_own(rounds, ranks, member) - ranks.first : 0;
      for (Index round = rounds.first; round < rounds.end; ++round) {
        const Range running{ranks.first, std::min(ranks.end, packed.active(round))};
        if (running.size() > 0) run_round(round, projected_.from(row), running, phase);
        row += are_own ? running.size() : packed.active(round);
      }
    });
  }

  // Returns the first row, which follows those of all lower ranks.
  Index project_own(Range rounds, Range ranks, Index member) {
    Index first = 0;
    for (Index round = rounds.first; round < rounds.end; ++round) {
      first += std::min(ranks.first, packed.active(round));
    }
    Range rows{first, first};
    for (Index round = rounds.first; round < rounds.end; ++round) {
      packed.for_each_step(round, ranks, [&](Index, const Step& step) {
        gather(step, member, rows.first, rows.end++);
        if (rows.size() == kTaskRows) project(member, std::exchange(rows, {rows.end, rows.end}));
      });
    }
    project(member, rows);
    return first;
  }

  // Readies a step's input for a row of the block, in a task that starts at `first_row`.
  void gather(const Step& step, Index member, Index first_row, Index row) {
    const float* source = x + batch_major(step.sequence, step.time) * x_width;
    if (is_summed) copy_padded(projected_.row(row), source, size, kGates);
    copy_padded(gathered_.row(member * kTaskRows + row - first_row), source, features);
  }

  void project(Index member, Range rows) {
    if (is_summed) return;
    multiply({rows.size(), features, kGates * vectors}, gathered_.from(member * kTaskRows),
             input_kernel_, {bias_.data}, projected_.from(rows.first));
  }

  // `projected` has a row for each rank.
  template <typename Phase>
  void run_round(Index round, Matrix projected, Range ranks, const Phase& phase) {
    const Matrix hidden = state_.from(0, (kParts - 1) * vectors);
    if (heads_) {
      const Matrix recalled = heads_->write_and_read(round, ranks, hidden);
      multiply({ranks.size(), memory.recalled(), kGates * vectors}, recalled.from(ranks.first),
               input_kernel_.from(features, 0), projected.from(ranks.first),
               projected.from(ranks.first));
    }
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
    if (heads_) heads_->move(round, ranks, hidden, carries_.front().shown);
    for (const Carry& carry : carries_) carry.restart(round + 1, ranks);
  }

  // The hidden kernel's product with `source`, for those units of those gates.
  void recur(Matrix source, Range ranks, Range gates, Range units) {
    const Index together = units.size() == vectors ? gates.size() : 1;
    const Matrix start{Cell::kHiddenBias ? extras_.data : nullptr};
    for (Index gate = gates.first; gate < gates.end; gate += together) {
      const Index strip = gate * vectors + units.first;
      multiply({ranks.size(), fed_back, together * units.size()}, source.from(ranks.first),
               hidden_kernel_.from(0, strip), start.from(0, strip),
               gates_.from(ranks.first, strip));
    }
  }

  void apply_reset(Matrix projected, Range ranks, Range units) {
    for (Index rank = ranks.first; rank < ranks.end; ++rank) {
      for (Index unit = units.first * kLanes; unit < units.end * kLanes; unit += kLanes) {
        const Vec r = sigmoid(load(projected.row(rank) + unit) + load(gates_.row(rank) + unit));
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
      const auto save = [&](int index, Index unit, Vec value) LAYERKIT_INLINE_LAMBDA {
        if (!saves_) return;
        prefetch(saved_[index] + saved_at + unit, packed.direction() * batch * size);
        store(saved_[index] + saved_at + unit, value, size - unit);
      };
      // Two passes over the row: in one, the last tanh would wait for the gates before it.
      float *const state_row = state_.row(rank), *const gates_row = gates_.row(rank);
      for (Index unit = units.first * kLanes; unit < units.end * kLanes; unit += kLanes) {
        auto state = load_each<kParts>(state_row + unit, pitch);
        unrolled<kParts>([&](auto part) LAYERKIT_INLINE_LAMBDA { save(part, unit, state[part]); });
        store_each(gates_row + unit, pitch,
                   Cell::begin(state, load_each<kGates>(projected.row(rank) + unit, pitch),
                               load_each<kGates>(gates_row + unit, pitch),
                               load_each<kExtras>(extras_.data + unit, pitch)));
        store_each(state_row + unit, pitch, state);
      }
      for (Index unit = units.first * kLanes; unit < units.end * kLanes; unit += kLanes) {
        auto state = load_each<kParts>(state_row + unit, pitch);
        auto gates = load_each<kSavedGates>(gates_row + unit, pitch);
        Cell::finish(state, gates);
        unrolled<kSavedGates>(
            [&](auto gate) LAYERKIT_INLINE_LAMBDA { save(kParts + gate, unit, gates[gate]); });
        store_each(state_row + unit, pitch, state);
        unrolled<kParts>([&](auto part) LAYERKIT_INLINE_LAMBDA {
          if (!shown_[part]) return;
          prefetch(shown_[part] + shown_at + unit, packed.direction() * size);
          store(shown_[part] + shown_at + unit, state[part], size - unit);
        });
      }
    }
  }

  // Writes the last state, and all that belongs to masked steps.
  void finish_sequence(Index rank) {
    for (const Carry& carry : carries_) carry.finish(rank);
    const Index sequence = packed.sequence(rank);
    for (Index time = 0; packed.count(rank) < length && time < length; ++time) {
      if (packed.is_valid(sequence, time)) continue;
      for (const Tensor& saved : all_saved_) {
        const Index width = saved.shape.back();
        std::fill_n(saved.as() + time_major(sequence, time) * width, width, 0.f);
      }
    }
  }

  std::vector<Carry> carries_;
  std::optional<Heads> heads_;
  std::vector<Tensor> all_saved_;
  // The cell's own arrays among those.
  Parts shown_;
  std::array<float*, kSaved> saved_{};
  bool saves_;
  const std::vector<Range> blocks_ = packed.blocks(0, block_steps);
  const OwnedStrips input_kernel_{features + memory.recalled(), kGates * vectors};
  const OwnedStrips hidden_kernel_{fed_back, kGates * vectors};
  const OwnedMatrix bias_{1, kGates * vectors}, extras_{1, kExtras * vectors};
  // One row for each step of a task, and of a block.
  const OwnedMatrix gathered_{threads * kTaskRows, feature_vectors};
  const OwnedMatrix projected_{block_steps, kGates * vectors};
  // One row for each rank.
  const OwnedMatrix state_{batch, kParts * vectors};
  // It holds the hidden kernel's product, and then the gates.
  const OwnedMatrix gates_{batch, kSavedGates * vectors};
  const OwnedMatrix reset_hidden_{Cell::kResetFirst ? batch : 0, vectors};
};

void recurrent_forward(const Call& call) { run_for_cell<Forward>(call); }

LAYERKIT_KERNEL(recurrent_forward, layer_options());

}  // namespace
}  // namespace layerkit::recurrent
