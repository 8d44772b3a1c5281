// What a Neural Turing Machine adds to each round of its controller, forward and backward.
//
// Before the cell, the heads write and read, and what they read joins the cell's input. After it,
// they move. The products that instruct them take all ranks at once, and the rest goes sequence by
// sequence. Both classes take any range of ranks on any thread, and work in the first one's row of
// their workspace.
#pragma once

#include "recurrent/carry.h"
#include "recurrent/turing/addressing.h"
#include "recurrent/weight_gradients.h"

namespace layerkit::recurrent {

// What the forward pass saves of the heads at each step, beside the bank that it started from.
class SavedHeads {
 public:
  enum Array { kBank, kRecalled, kEdits, kControls, kOutput };

  // `rest` has the arrays after the bank.
  SavedHeads(const Layer& layer, const Tensor* bank, const Tensor* rest)
      : layer_(layer), bank_(bank), rest_(rest) {}

  float* at(Array array, const Step& step) const {
    return of(array).as() + layer_.time_major(step.sequence, step.time) * of(array).shape.back();
  }
  // Does nothing in inference, which has no arrays.
  void save(Array array, const Step& step, const float* values) const {
    if (bank_) std::copy_n(values, of(array).shape.back(), at(array, step));
  }

 private:
  const Tensor& of(Array array) const { return array == kBank ? *bank_ : rest_[array - 1]; }

  const Layer& layer_;
  const Tensor *bank_, *rest_;
};

// A dense layer from the controller's output to numbers for the heads.
class Instructor {
 public:
  // `weights` are the kernel and the bias.
  Instructor(const Layer& layer, const Tensor* weights) : layer_(layer), weights_(weights) {}

  void prepare(Team& team) {
    pack(team, kernel_, weights_[0].as(), layer_.size, width_, 1);
    copy_padded(bias_.data, weights_[1].as(), width_);
  }

  // Both matrices have a row for each rank.
  Matrix apply(Matrix hidden, Range ranks) const {
    multiply({ranks.size(), layer_.size, vectors_}, hidden.from(ranks.first), kernel_, {bias_.data},
             results_.from(ranks.first));
    return results_;
  }

 private:
  const Layer& layer_;
  const Tensor* weights_;
  const Index width_ = weights_[1].size(), vectors_ = ceil_div(width_, kLanes);
  const OwnedStrips kernel_{layer_.size, vectors_};
  const OwnedMatrix bias_{1, vectors_}, results_{layer_.batch, vectors_};
};

class InstructorGradient {
 public:
  InstructorGradient(const Layer& layer, const Tensor* weights)
      : layer_(layer), weights_(weights) {}

  void prepare(Team& team) {
    pack_transposed(team, kernel_, weights_[0].as(), layer_.size, width_, 1);
    sums_.clear(team);
  }

  // Where the gradient of the numbers goes, for the step in that row of the block.
  float* d_results(Index row) const { return d_results_.row(row); }

  // Adds to the gradient of the controller's output, for a round that starts at `row`.
  void retreat(Index row, Range ranks, Matrix d_hidden) const {
    d_hidden = d_hidden.from(ranks.first);
    multiply({ranks.size(), width_, layer_.vectors}, d_results_.from(row + ranks.first), kernel_,
             d_hidden, d_hidden);
  }

  // As those of `WeightGradients`.
  void record(Index row, const float* hidden) { sums_.record(row, hidden, nullptr, nullptr); }
  void add(Team& team, Index steps) { sums_.add(team, steps, d_results_, {}); }
  void write(Team& team, const Tensor* results) {
    sums_.write(team, {results[0].as(), nullptr, results[1].as(), nullptr});
  }

 private:
  const Layer& layer_;
  const Tensor* weights_;
  const Index width_ = weights_[1].size(), vectors_ = ceil_div(width_, kLanes);
  const OwnedStrips kernel_{vectors_ * kLanes, layer_.vectors};  // Transposed.
  const OwnedMatrix d_results_{layer_.block_steps, vectors_};
  // A dense layer's are those of an RNN whose hidden kernel has no rows.
  WeightGradients<Rnn<false>> sums_{layer_, layer_.size, 0, width_};
};

inline Index workspace_vectors(const MemoryShape& shape) {
  return ceil_div(std::max(shape.edits(), Addressing::workspace_size(shape)), kLanes);
}

class Heads {
 public:
  Heads(const Layer& layer, SavedHeads saved) : layer_(layer), saved_(saved) {}

  Matrix banks() const { return banks_; }

  void prepare(Team& team) {
    editor_.prepare(team);
    mover_.prepare(team);
  }

  // Returns what the heads read, in a row for each rank.
  Matrix write_and_read(Index round, Range ranks, Matrix hidden) const {
    const Matrix edits = editor_.apply(hidden, ranks);
    layer_.packed.for_each_step(round, ranks, [&](Index rank, const Step& step) {
      float *const bank = banks_.row(rank), *const recalled = recalled_.row(rank);
      const Memory memory(shape_, bank);
      saved_.save(SavedHeads::kBank, step, bank);
      Writing(shape_, edits.row(rank), workspace_.row(ranks.first), bank).apply(memory, memory);
      for (Index head = 0; head < shape_.reads; ++head) {
        memory.read(bank + shape_.weights_at(head), recalled + head * shape_.columns);
      }
      saved_.save(SavedHeads::kEdits, step, edits.row(rank));
      saved_.save(SavedHeads::kRecalled, step, recalled);
    });
    return recalled_;
  }

  // `shown` gets the bank after each step, unless it is null.
  void move(Index round, Range ranks, Matrix hidden, float* shown) const {
    const Matrix controls = mover_.apply(hidden, ranks);
    layer_.packed.for_each_step(round, ranks, [&](Index rank, const Step& step) {
      float* const bank = banks_.row(rank);
      Addressing addressing(shape_, Memory(shape_, bank), workspace_.row(ranks.first));
      for (Index head = 0; head < shape_.heads(); ++head) {
        float* const weights = bank + shape_.weights_at(head);
        const float* own = controls.row(rank) + head * shape_.controls_per_head();
        std::copy_n(addressing.move(own, weights), shape_.rows, weights);
      }
      saved_.save(SavedHeads::kControls, step, controls.row(rank));
      saved_.save(SavedHeads::kOutput, step, hidden.row(rank));
      if (!shown) return;
      const Index size = shape_.bank_size();
      std::copy_n(bank, size, shown + layer_.batch_major(step.sequence, step.time) * size);
    });
  }

 private:
  const Layer& layer_;
  const MemoryShape& shape_ = layer_.memory;
  const SavedHeads saved_;
  Instructor editor_{layer_, layer_.head_weights()}, mover_{layer_, layer_.head_weights() + 2};
  // One row for each rank.
  const OwnedMatrix banks_{layer_.batch, ceil_div(shape_.bank_size(), kLanes)};
  const OwnedMatrix recalled_{layer_.batch, ceil_div(shape_.recalled(), kLanes)};
  const OwnedMatrix workspace_{layer_.batch, workspace_vectors(shape_)};
};

// `row` is where a round starts within its block. The memory after writing and the stages of
// addressing are computed again, which costs less than reading them back would.
class HeadGradients {
 public:
  HeadGradients(const Layer& layer, SavedHeads saved) : layer_(layer), saved_(saved) {}

  Matrix d_banks() const { return d_banks_; }

  void prepare(Team& team) {
    editor_.prepare(team);
    mover_.prepare(team);
    const float* kernel = layer_.input_kernel() + layer_.features * gates_ * layer_.size;
    pack_transposed(team, recall_kernel_, kernel, shape_.recalled(), layer_.size, gates_);
  }

  void retreat_through_move(Index round, Index row, Range ranks, Matrix d_hidden) const {
    layer_.packed.for_each_step(round, ranks, [&](Index rank, const Step& step) {
      float* const bank = saved_.at(SavedHeads::kBank, step);
      const Memory written(shape_, written_.row(rank));
      writing(step, ranks).apply(Memory(shape_, bank), written);

      float* const d_bank = d_banks_.row(rank);
      Addressing addressing(shape_, written, workspace_.row(ranks.first));
      for (Index head = 0; head < shape_.heads(); ++head) {
        const Index own = head * shape_.controls_per_head(), weights = shape_.weights_at(head);
        addressing.retreat(saved_.at(SavedHeads::kControls, step) + own, bank + weights,
                           d_bank + weights, Memory(shape_, d_bank),
                           mover_.d_results(row + rank) + own);
      }
    });
    mover_.retreat(row, ranks, d_hidden);
  }

  // `d_sums` is the gradient at the cell's sums, with a row for each rank.
  void retreat_through_read_and_write(Index round, Index row, Range ranks, Matrix d_sums,
                                      Matrix d_hidden) const {
    multiply({ranks.size(), sum_count_, recalled_vectors_}, d_sums.from(ranks.first),
             recall_kernel_, {}, d_recalled_.from(ranks.first));
    layer_.packed.for_each_step(round, ranks, [&](Index rank, const Step& step) {
      float *const bank = saved_.at(SavedHeads::kBank, step), *const d_bank = d_banks_.row(rank);
      const Memory written(shape_, written_.row(rank));
      for (Index head = 0; head < shape_.reads; ++head) {
        const float* d_word = d_recalled_.row(rank) + head * shape_.columns;
        const Index weights = shape_.weights_at(head);
        written.retreat_through_read(bank + weights, d_word, Memory(shape_, d_bank),
                                     d_bank + weights);
      }
      const Step& earlier =
          layer_.packed.step(layer_.packed.start(std::max<Index>(round - 1, 0)) + rank);
      writing(step, ranks)
          .retreat(Memory(shape_, bank), d_bank, editor_.d_results(row + rank), written,
                   saved_.at(SavedHeads::kBank, earlier));
    });
    editor_.retreat(row, ranks, d_hidden);
  }

  // Notes the step in that row of the block, which started from `hidden`. Returns what it read.
  const float* record(Index row, const Step& step, const float* hidden) {
    editor_.record(row, hidden);
    mover_.record(row, saved_.at(SavedHeads::kOutput, step));
    return saved_.at(SavedHeads::kRecalled, step);
  }

  void add(Team& team, Index steps) {
    editor_.add(team, steps);
    mover_.add(team, steps);
  }

  void write(Team& team, const Tensor* results) {
    editor_.write(team, results);
    mover_.write(team, results + 2);
  }

 private:
  Writing writing(const Step& step, Range ranks) const {
    return {shape_, saved_.at(SavedHeads::kEdits, step), workspace_.row(ranks.first),
            saved_.at(SavedHeads::kBank, step)};
  }

  const Layer& layer_;
  const MemoryShape& shape_ = layer_.memory;
  const SavedHeads saved_;
  const Index gates_ = layer_.weights[0].shape[1] / layer_.size;
  const Index sum_count_ = gates_ * layer_.vectors * kLanes;
  const Index recalled_vectors_ = ceil_div(shape_.recalled(), kLanes);
  InstructorGradient editor_{layer_, layer_.head_weights()};
  InstructorGradient mover_{layer_, layer_.head_weights() + 2};
  // The rows of the input kernel that multiply what was read, transposed.
  const OwnedStrips recall_kernel_{sum_count_, recalled_vectors_};
  // One row for each rank.
  const OwnedMatrix d_banks_{layer_.batch, ceil_div(shape_.bank_size(), kLanes)};
  const OwnedMatrix written_{layer_.batch, ceil_div(shape_.rows * shape_.columns, kLanes)};
  const OwnedMatrix d_recalled_{layer_.batch, recalled_vectors_};
  const OwnedMatrix workspace_{layer_.batch, workspace_vectors(shape_)};
};

}  // namespace layerkit::recurrent
