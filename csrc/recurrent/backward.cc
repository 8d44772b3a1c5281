// The gradients of the RNN, the LSTM and the GRU, alone or as an NTM's controller.
//
// Loop order: blocks of rounds (packed_sequences.h) from the last to the first; in each, round by
// round the gates' gradients and their product with the transposed hidden kernel; then, for all the
// block's steps at once, the products that give the gradients of x and of the weights. The gates'
// gradients thus never leave the cache. gemm/strided.cc has the register tile.
#include "recurrent/turing/heads.h"

namespace layerkit::recurrent {
namespace {

// Inputs after x: the gradients of the last state's parts and of those shown at every step, then
// the saved states, gates and `SavedHeads`. Results: the gradients of x, the state, the initial
// state and the weights.
template <typename Cell>
class Backward : public Layer {
 public:
  explicit Backward(const Call& call) : Layer(call) {
    const Index parts = kParts + bool(memory);
    const Tensor *d_last = &call.inputs[2], *input = d_last + parts, *d_first = &call.results[1];
    const std::vector<float*> d_shown = take_shown(input, *this, parts);
    const Tensor* const saved_bank = memory ? input++ : nullptr;
    starts_ = take<kParts>(input);
    gates_ = take<kSavedGates>(input);
    if (memory) heads_.emplace(*this, SavedHeads(*this, saved_bank, input));
    for (Index part = 0; part < parts; ++part) {
      const Index of_cell = part - bool(memory);
      const Matrix rows = of_cell < 0 ? heads_->d_banks() : d_state_.from(0, of_cell * vectors);
      carries_.push_back({*this, d_last[part].shape.back(), rows, d_last[part].as(), d_shown[part],
                          d_first[part].as(), d_first[parts + part].as()});
    }
    d_x_ = call.results[0].as();
    d_head_weights_ = d_first + 2 * parts;
    const Tensor* d_weights = &call.results[call.results.size() - 4];
    d_weights_ = take<4>(d_weights);
  }

  void run(Team& team) {
    copy_padded(extras_.data, extras(), size, std::min(kGates, kExtras));
    pack_transposed(team, input_kernel_, input_kernel(), features, size, kGates);
    pack_transposed(team, hidden_kernel_, hidden_kernel(), fed_back, size, kGates);
    weight_gradients_.clear(team);
    if (heads_) heads_->prepare(team);
    for (const CarryGradient& carry : carries_) {
      for (Index rank = 0; rank < batch; ++rank) carry.start(rank);
    }
    for (auto block = blocks_.rbegin(); block != blocks_.rend(); ++block) {
      const Range rounds = *block, steps = packed.steps_of(rounds);
      share_steps(team, *this, packed.active(rounds.first),
                  [&](Range ranks, Index, const auto& phase) {
                    for (Index round = rounds.end; round-- > rounds.first;) {
                      const Range active{ranks.first, std::min(ranks.end, packed.active(round))};
                      if (active.size() > 0) run_round(round, steps.first, active, phase);
                    }
                  });
      for_each_rows(team, steps.size(),
                    [&](Range rows, Index member) { finish_steps(steps.first, rows, member); });
      weight_gradients_.add(team, steps.size(), d_sums_, d_extras_);
      if (heads_) heads_->add(team, steps.size());
    }
    team.for_each(batch, [&](Index rank, Index) { finish_sequence(rank); });
    weight_gradients_.write(team, d_weights_);
    if (heads_) heads_->write(team, d_head_weights_);
  }

 private:
  static constexpr int kGates = Cell::kGates, kParts = Cell::kParts,
                       kSavedGates = Cell::kSavedGates;
  static constexpr bool kHasExtras = Cell::kPeepholes || Cell::kHiddenBias;
  using Parts = std::array<float*, kParts>;

  float* d_state(Index rank, int part) const { return d_state_.from(rank, part * vectors).data; }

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

    const Matrix d_hidden = carries_.back().rows;
    if (heads_) {
      for (const CarryGradient& carry : carries_) carry.receive(round, ranks, carry.all_units());
      heads_->retreat_through_move(round, row, ranks, d_hidden);
    }
    phase([&](Range units) {
      if (!heads_) {
        for (const CarryGradient& carry : carries_) carry.receive(round, ranks, units);
      }
      retreat(round, d_sums, d_extras, ranks, units);
    });
    if constexpr (Cell::kResetFirst) {
      phase([&](Range units) {
        recur({2, 3}, units, {}, d_reset_hidden_);
        retreat_through_reset(round, d_sums, d_extras, ranks, units);
      });
    }
    if (fed_back > 0) {
      phase([&](Range units) {
        recur({0, Cell::kResetFirst ? 2 : kGates}, units, d_hidden, d_hidden);
      });
    }
    if (heads_) heads_->retreat_through_read_and_write(round, row, ranks, d_sums, d_hidden);
    for (const CarryGradient& carry : carries_) carry.divert_restarts(round, ranks);
  }

  void retreat(Index round, Matrix d_sums, Matrix d_extras, Range ranks, Range units) {
    const Index pitch = vectors * kLanes;
    for (Index rank = ranks.first; rank < ranks.end; ++rank) {
      const Step& step = packed.step(packed.start(round) + rank);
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

  // Writes the gradient of x for some rows of a block, and readies them for the weights' gradients.
  void finish_steps(Index block_start, Range rows, Index member) {
    const Matrix d_inputs = d_inputs_.from(member * kTaskRows);
    multiply({rows.size(), kGates * vectors * kLanes, feature_vectors}, d_sums_.from(rows.first),
             input_kernel_, {}, d_inputs);
    for (Index row = rows.first; row < rows.end; ++row) {
      const Step& step = packed.step(block_start + row);
      const Index input_at = batch_major(step.sequence, step.time) * x_width;
      const Index saved_at = time_major(step.sequence, step.time) * size;
      float* const spare = d_inputs.row(row - rows.first);
      std::copy_n(spare, features, d_x_ + input_at);
      for (Index gate = 0; is_summed && gate < kGates; ++gate) {
        std::copy_n(d_sums_.from(row, gate * vectors).data, size, d_x_ + input_at + gate * size);
      }
      const float *input = x + input_at, *hidden = starts_.back() + saved_at;
      if (heads_) {
        // A controller's input is x, and then what the heads read.
        std::copy_n(input, features, spare);
        std::copy_n(heads_->record(row, step, hidden), memory.recalled(), spare + features);
        input = spare;
      }
      weight_gradients_.record(row, input, hidden, gates_.back() + saved_at);
    }
  }

  // Writes the gradient of the first state, and of x at the steps that no block covered.
  void finish_sequence(Index rank) {
    const Index sequence = packed.sequence(rank);
    Index round = 0;
    for (Index position = 0; position < length; ++position) {
      const Index time = packed.time_at(position);
      if (packed.is_valid(sequence, time) && round++ >= first_round_) continue;
      std::fill_n(d_x_ + batch_major(sequence, time) * x_width, x_width, 0.f);
    }
    for (const CarryGradient& carry : carries_) carry.finish(rank);
  }

  std::vector<CarryGradient> carries_;
  std::optional<HeadGradients> heads_;
  Parts starts_;
  std::array<float*, kSavedGates> gates_;
  std::array<float*, 4> d_weights_;
  const Tensor* d_head_weights_;
  float* d_x_;
  const Index inputs_ = features + memory.recalled();
  const Index first_round_ = packed.first_live_round();
  const std::vector<Range> blocks_ = packed.blocks(first_round_, block_steps);
  WeightGradients<Cell> weight_gradients_{*this, inputs_, fed_back, size};
  // Transposed.
  const OwnedStrips input_kernel_{kGates * vectors * kLanes, feature_vectors};
  const OwnedStrips hidden_kernel_{kGates * vectors * kLanes, ceil_div(fed_back, kLanes)};
  const OwnedMatrix extras_{1, kExtras * vectors};
  // One row for each step of a task, and of a block.
  const OwnedMatrix d_inputs_{threads * kTaskRows, ceil_div(inputs_, kLanes)};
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
