// The gradients of the RNN, the LSTM and the GRU.
//
// Loop order: blocks of rounds (packed_sequences.h) from the last to the first; in each, round by
// round the gates' gradients and their product with the transposed hidden kernel; then, for all the
// block's steps at once, the products that give the gradients of x and of the weights. The gates'
// gradients thus never leave the cache. product.cc has the register tile.
#include "recurrent/weight_gradients.h"

namespace layerkit::recurrent {
namespace {

// Inputs after x: the gradients of the last state's parts and of those shown at every step, then
// the saved states and gates. Results: the gradients of x, the state, the initial state and the
// weights.
template <typename Cell>
class Backward : public Layer {
 public:
  explicit Backward(const Call& call) : Layer(call) {
    const Tensor *input = &call.inputs[2], *result = call.results.data();
    d_last_ = take<kParts>(input);
    d_shown_ = take<kParts>(input, all_parts ? kParts : 1);
    starts_ = take<kParts>(input);
    gates_ = take<kSavedGates>(input);
    d_x_ = result++->as();
    d_first_ = take<kParts>(result);
    d_initial_ = take<kParts>(result);
    d_weights_ = take<4>(result);
  }

  void run(Team& team) {
    copy_padded(extras_.data, extras(), size, std::min(kGates, kExtras));
    pack_transposed(team, input_kernel_, input_kernel(), features);
    pack_transposed(team, hidden_kernel_, hidden_kernel(), size);
    weight_gradients_.clear(team);
    for (Index rank = 0; rank < batch; ++rank) {
      for (int part = 0; part < kParts; ++part) {
        const Index at = packed.sequence(rank) * size;
        copy_padded(d_state(rank, part), d_last_[part] + at, size);
        std::fill_n(d_initial_[part] + at, size, 0.f);
      }
    }
    for (auto block = blocks_.rbegin(); block != blocks_.rend(); ++block) {
      const Range rounds = *block, steps = packed.steps_of(rounds);
      share_steps(team, *this, packed.active(rounds.first), [&](Range ranks, const auto& phase) {
        for (Index round = rounds.end; round-- > rounds.first;) {
          const Range active{ranks.first, std::min(ranks.end, packed.active(round))};
          if (active.size() > 0) run_round(round, steps.first, active, phase);
        }
      });
      for_each_rows(team, steps.size(),
                    [&](Range rows, Index member) { finish_steps(steps.first, rows, member); });
      weight_gradients_.add(team, steps.size(), d_sums_, d_extras_);
    }
    team.for_each(batch, [&](Index rank, Index) { finish_sequence(rank); });
    weight_gradients_.write(team, d_weights_);
  }

 private:
  static constexpr int kGates = Cell::kGates, kParts = Cell::kParts,
                       kSavedGates = Cell::kSavedGates;
  static constexpr bool kHasExtras = Cell::kPeepholes || Cell::kHiddenBias;
  using Parts = std::array<float*, kParts>;

  float* d_state(Index rank, int part) const { return d_state_.from(rank, part * vectors).data; }

  void pack_transposed(Team& team, Strips to, const float* kernel, Index rows) {
    team.for_each(ceil_div(rows, kLanes), [&](Index strip, Index) {
      for (Index vector = 0; vector < kGates * vectors; ++vector) {
        const Index unit = vector % vectors * kLanes, column = vector / vectors * size + unit;
        std::array<Vec, kLanes> square{};
        for (Index lane = 0, row = strip * kLanes; lane < kLanes && row < rows; ++lane, ++row) {
          square[lane] = load(kernel + row * kGates * size + column, size - unit);
        }
        store_each(to.at(vector * kLanes, strip), kLanes, transposed(square));
      }
    });
  }

  template <typename Phase>
  void run_round(Index round, Index block_start, Range ranks, const Phase& phase) {
    const Index row = packed.start(round) - block_start;
    const Matrix d_sums = d_sums_.from(row), d_extras = d_extras_.from(kHasExtras ? row : 0);
    const Matrix d_product = Cell::kHiddenBias ? d_extras : d_sums;
    // Takes the gradient of those gates back through the hidden kernel, to those units.
    const auto recur = [&](Range gates, Range units, Matrix start, Matrix result) {
      multiply({ranks.size(), gates.size() * vectors * kLanes, units.size()},
               d_product.from(ranks.first, gates.first * vectors),
               hidden_kernel_.from(gates.first * vectors * kLanes, units.first),
               start.from(ranks.first, units.first), result.from(ranks.first, units.first));
    };

    phase([&](Range units) { retreat(round, d_sums, d_extras, ranks, units); });
    if constexpr (Cell::kResetFirst) {
      phase([&](Range units) {
        recur({2, 3}, units, {}, d_reset_hidden_);
        retreat_through_reset(round, d_sums, d_extras, ranks, units);
      });
    }
    phase([&](Range units) {
      const Matrix d_hidden = d_state_.from(0, (kParts - 1) * vectors);
      recur({0, Cell::kResetFirst ? 2 : kGates}, units, d_hidden, d_hidden);
      divert_restarts(round, ranks, units);
    });
  }

  void retreat(Index round, Matrix d_sums, Matrix d_extras, Range ranks, Range units) {
    const Index pitch = vectors * kLanes;
    for (Index rank = ranks.first; rank < ranks.end; ++rank) {
      const Step& step = packed.step(packed.start(round) + rank);
      if (step.flags & kFrozen) {
        clear_state(rank, units);
      } else {
        add_shown(rank, step.time, holds ? step.span : 1, units);
      }
      const Index saved_at = time_major(step.sequence, step.time) * size;
      for (Index unit = units.first * kLanes; unit < units.end * kLanes; unit += kLanes) {
        auto d_state = load_each<kParts>(d_state_.row(rank) + unit, pitch);
        Extras d_extra;
        const auto d_sum =
            Cell::retreat(d_state, load_from_each(starts_, saved_at + unit, size - unit),
                          load_from_each(gates_, saved_at + unit, size - unit),
                          load_each<kExtras>(extras_.data + unit, pitch), d_extra);
        store_each(d_state_.row(rank) + unit, pitch, d_state);
        store_each(d_sums.row(rank) + unit, pitch, d_sum);
        if (kHasExtras) store_each(d_extras.row(rank) + unit, pitch, d_extra);
      }
    }
  }

  void retreat_through_reset(Index round, Matrix d_sums, Matrix d_extras, Range ranks,
                             Range units) {
    for (Index rank = ranks.first; rank < ranks.end; ++rank) {
      const Step& step = packed.step(packed.start(round) + rank);
      const Index saved_at = time_major(step.sequence, step.time) * size;
      for (Index unit = units.first * kLanes; unit < units.end * kLanes; unit += kLanes) {
        Vec d_hidden = load(d_state(rank, 0) + unit);
        const Vec d_r =
            Cell::retreat_through_reset(d_hidden, load(d_reset_hidden_.row(rank) + unit),
                                        load(starts_[0] + saved_at + unit, size - unit),
                                        load(gates_[0] + saved_at + unit, size - unit));
        store(d_state(rank, 0) + unit, d_hidden);
        store(d_sums.row(rank) + unit, d_r);
        store(d_extras.row(rank) + unit, d_r);
      }
    }
  }

  // Adds to the state's gradient that of `count` outputs from `time` on, which all showed it.
  void add_shown(Index rank, Index time, Index count, Range units) {
    for (; count > 0; --count, time += packed.direction()) {
      for (int part = 0; part < kParts; ++part) {
        if (!d_shown_[part]) continue;
        const float* shown = d_shown_[part] + batch_major(packed.sequence(rank), time) * size;
        float* total = d_state(rank, part);
        for (Index unit = units.first * kLanes; unit < units.end * kLanes; unit += kLanes) {
          store(total + unit, load(total + unit) + load(shown + unit, size - unit));
        }
      }
    }
  }

  void clear_state(Index rank, Range units) {
    for (int part = 0; part < kParts; ++part) {
      std::fill_n(d_state(rank, part) + units.first * kLanes, units.size() * kLanes, 0.f);
    }
  }

  // A step that restarted came from the initial state, and not from the step before.
  void divert_restarts(Index round, Range ranks, Range units) {
    for (Index rank = ranks.first; rank < ranks.end; ++rank) {
      const Step& step = packed.step(packed.start(round) + rank);
      if (!(step.flags & kRestart)) continue;
      for (int part = 0; part < kParts; ++part) {
        for (Index unit = units.first * kLanes; unit < std::min(units.end * kLanes, size); ++unit) {
          d_initial_[part][step.sequence * size + unit] += d_state(rank, part)[unit];
        }
      }
      clear_state(rank, units);
    }
  }

  // Writes the gradient of x for some rows of a block, and readies them for the weights' gradients.
  void finish_steps(Index block_start, Range rows, Index member) {
    const Matrix d_inputs = d_inputs_.from(member * kTaskRows);
    multiply({rows.size(), kGates * vectors * kLanes, feature_vectors}, d_sums_.from(rows.first),
             input_kernel_, {}, d_inputs);
    for (Index row = rows.first; row < rows.end; ++row) {
      const Step& step = packed.step(block_start + row);
      const Index input_at = batch_major(step.sequence, step.time) * features;
      const Index saved_at = time_major(step.sequence, step.time) * size;
      std::copy_n(d_inputs.row(row - rows.first), features, d_x_ + input_at);
      weight_gradients_.record(row, x + input_at, starts_.back() + saved_at,
                               gates_.back() + saved_at);
    }
  }

  // Writes the gradient of the first state, and of x at the steps that no block covered.
  void finish_sequence(Index rank) {
    const Index sequence = packed.sequence(rank);
    Index round = 0;
    for (Index position = 0; position < length; ++position) {
      const Index time = packed.time_at(position);
      if (packed.is_valid(sequence, time) && round++ >= first_round_) continue;
      std::fill_n(d_x_ + batch_major(sequence, time) * features, features, 0.f);
      if (holds && round == 0) add_shown(rank, time, 1, {0, vectors});
    }
    if (packed.count(rank) > 0 && packed.step(rank).flags & kFrozen)
      clear_state(rank, {0, vectors});
    for (int part = 0; part < kParts; ++part) {
      std::copy_n(d_state(rank, part), size, d_first_[part] + sequence * size);
    }
  }

  Parts d_last_, d_shown_, starts_, d_first_, d_initial_;
  std::array<float*, kSavedGates> gates_;
  std::array<float*, 4> d_weights_;
  float* d_x_;
  const Index first_round_ = packed.first_live_round();
  const std::vector<Range> blocks_ = packed.blocks(first_round_, block_steps);
  WeightGradients<Cell> weight_gradients_{*this};
  // Transposed.
  const OwnedStrips input_kernel_{kGates * vectors * kLanes, feature_vectors};
  const OwnedStrips hidden_kernel_{kGates * vectors * kLanes, vectors};
  const OwnedMatrix extras_{1, kExtras * vectors};
  // One row for each step of a task, and of a block.
  const OwnedMatrix d_inputs_{threads * kTaskRows, feature_vectors};
  const OwnedMatrix d_sums_{block_steps, kGates * vectors};
  const OwnedMatrix d_extras_{kHasExtras ? block_steps : 0, kExtras * vectors};
  // One row for each rank.
  const OwnedMatrix d_state_{batch, kParts * vectors};
  const OwnedMatrix d_reset_hidden_{Cell::kResetFirst ? batch : 0, vectors};
};

void recurrent_backward(const Call& call) { run_for_cell<Backward>(call); }

LAYERKIT_KERNEL(recurrent_backward, layer_options());

}  // namespace
}  // namespace layerkit::recurrent
