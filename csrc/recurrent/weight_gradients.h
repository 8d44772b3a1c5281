// The gradients of a layer's weights, summed block by block.
//
// Loop order: one task for each panel of a gate's columns. It packs that panel of the block's
// gradients, which then stays near the core while all features pass over it (gemm/strided.cc). The
// running sums of a panel are contiguous, and belong to one task, so their order is the same on any
// machine.
#pragma once

#include "recurrent/layer.h"

namespace layerkit::recurrent {

template <typename Cell>
class WeightGradients {
 public:
  // The rows of the input kernel and of the hidden kernel, and the columns of each of their gates.
  WeightGradients(const Layer& layer, Index features, Index fed_back, Index size)
      : layer_(layer), features_(features), fed_back_(fed_back), size_(size) {}

  void clear(Team& team) {
    for_each_panel(team, [&](Index, Range, Matrix sums, Index) {
      std::fill_n(sums.data, rows_ * sums.pitch, 0.f);
    });
  }

  // Notes what the kernels multiplied at the step in that row of the block.
  void record(Index row, const float* input, const float* hidden, const float* reset_hidden) {
    const auto pack = [&](Strips to, const float* from, Index count) {
      for (Index first = 0; first < count; first += kLanes) {
        store(to.at(row, first / kLanes), load(from + first, count - first));
      }
    };
    pack(inputs_, input, features_);
    pack(hidden_, hidden, fed_back_);
    if (Cell::kResetFirst) pack(reset_hidden_, reset_hidden, fed_back_);
  }

  // Adds a block, given the gradients at its gates' sums and at the cell's extras.
  void add(Team& team, Index steps, Matrix d_sums, Matrix d_extras) {
    for_each_panel(team, [&](Index gate, Range units, Matrix sums, Index member) {
      const Index strip = gate * vectors_ + units.first;
      const Strips panel = panels_.from(0, member * kPanelVectors);
      const auto pack_and_total = [&](Matrix source, Index total_row) {
        pack_panel(panel, source.from(0, strip), steps, units.size(), sums.row(total_row));
      };
      pack_and_total(d_sums, bias_row_);
      accumulate_transposed({hidden_row_, steps, units.size()}, inputs_, panel, sums);
      if (Cell::kHiddenBias) pack_and_total(d_extras, extras_row_);
      const Strips& source = Cell::kResetFirst && gate == 2 ? reset_hidden_ : hidden_;
      accumulate_transposed({bias_row_ - hidden_row_, steps, units.size()}, source, panel,
                            sums.from(hidden_row_));
      if (Cell::kPeepholes && gate < kExtras) pack_and_total(d_extras, extras_row_);
    });
  }

  // `results` are in the order of the layer's weights. The last may be null.
  void write(Team& team, const std::array<float*, 4>& results) {
    const Index width = Cell::kGates * size_;
    for_each_panel(team, [&](Index gate, Range units, Matrix sums, Index) {
      const auto copy = [&](float* result, Index first_row, Index rows) {
        for (Index row = 0; row < rows; ++row) {
          for (Index vector = 0; vector < units.size(); ++vector) {
            const Index unit = (units.first + vector) * kLanes;
            const Vec sum = load(sums.from(first_row + row, vector).data);
            store(result + row * width + gate * size_ + unit, sum, size_ - unit);
          }
        }
      };
      copy(results[0], 0, features_);
      copy(results[1], hidden_row_, fed_back_);
      copy(results[2], bias_row_, 1);
      if (results[3] && gate < kExtras) copy(results[3], extras_row_, 1);
    });
  }

 private:
  // Calls body(gate, units, sums, member).
  template <typename Body>
  void for_each_panel(Team& team, const Body& body) const {
    // A cell with one gate has few panels, and narrower ones then keep every thread busy.
    const Index tasks = round_up(Cell::kGates * ceil_div(vectors_, kPanelVectors), team.size());
    const Index panels = std::min(ceil_div(tasks, Cell::kGates), vectors_);
    team.for_each(Cell::kGates * panels, [&](Index task, Index member) {
      const Index gate = task / panels;
      const Range units = part_of(vectors_, panels, task % panels);
      float* sums = sums_.part() + (gate * vectors_ + units.first) * kLanes * rows_;
      body(gate, units, Matrix{sums, units.size() * kLanes}, member);
    });
  }

  // Also adds the sum of the rows to `total`.
  static void pack_panel(Strips panel, Matrix source, Index rows, Index vectors, float* total) {
    as_constant<1, kPanelVectors>(vectors, [&](auto width) {
      Vec sums[width] = {};
      for (Index row = 0; row < rows; ++row) {
        unrolled<width>([&](auto vector) LAYERKIT_INLINE_LAMBDA {
          const Vec value = load(source.row(row) + vector * kLanes);
          store(panel.at(row, vector), value);
          sums[vector] += value;
        });
      }
      for (Index vector = 0; vector < width; ++vector) {
        store(total + vector * kLanes, load(total + vector * kLanes) + sums[vector]);
      }
    });
  }

  const Layer& layer_;
  const Index features_, fed_back_, size_, vectors_ = ceil_div(size_, kLanes);
  // The rows of the sums: the input kernel's, the hidden kernel's, the bias and the extras.
  const Index hidden_row_ = round_up(features_, kLanes);
  const Index bias_row_ = hidden_row_ + round_up(fed_back_, kLanes);
  const Index extras_row_ = bias_row_ + 1, rows_ = extras_row_ + 1;
  const Scratch<> sums_{rows_ * Cell::kGates * vectors_ * kLanes};
  const OwnedStrips inputs_{layer_.block_steps, ceil_div(features_, kLanes)};
  const OwnedStrips hidden_{layer_.block_steps, ceil_div(fed_back_, kLanes)};
  const OwnedStrips reset_hidden_{layer_.block_steps, Cell::kResetFirst ? vectors_ : 0};
  const OwnedStrips panels_{layer_.block_steps, layer_.threads * kPanelVectors};
};

}  // namespace layerkit::recurrent
