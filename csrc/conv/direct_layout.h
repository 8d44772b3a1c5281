// How the direct method maps channels to the lanes, terms and columns of its product.
//
// A term is a tap with one input channel, or with a vector of them. A column is a vector of output
// channels, or a single one.
#pragma once

#include "conv/boxes.h"
#include "conv/multiply.h"

namespace layerkit::conv {

// What the lanes of a vector hold.
enum class Lanes {
  kOutputs,  // Output channels; an input is broadcast to all.
  kInputs,   // Input channels, where outputs are too few; the lanes are summed at the end.
  kGroups,   // Groups of one channel each: a depthwise convolution.
};

inline double cost_per_output(const Channels& channels, Index taps, Lanes lanes) {
  constexpr double kLaneSum = 10, kLoadBound = 1.15;
  if (lanes == Lanes::kGroups) return kLoadBound * taps * ceil_div(channels.groups, kLanes);
  if (lanes == Lanes::kInputs) {
    return channels.groups * channels.outputs *
           (kLoadBound * taps * ceil_div(channels.inputs, kLanes) + kLaneSum);
  }
  const Index vectors = ceil_div(channels.outputs, kLanes);
  return channels.groups * taps * channels.inputs * (vectors == 1 ? kLoadBound : vectors);
}

inline Lanes choose_lanes(const Channels& channels, Index taps) {
  if (channels.inputs == 1 && channels.outputs == 1 && channels.groups > 1) return Lanes::kGroups;
  const auto cost = [&](Lanes lanes) { return cost_per_output(channels, taps, lanes); };
  return cost(Lanes::kInputs) < cost(Lanes::kOutputs) ? Lanes::kInputs : Lanes::kOutputs;
}

struct DirectLayout {
  static constexpr Index kBlockOutputs = 96, kDepthwiseChannels = 64;

  DirectLayout(const Channels& channels, Index taps, Index most_inputs)
      : channels(channels), lanes(choose_lanes(channels, taps)) {
    if (lanes == Lanes::kGroups) {
      this->channels = {1, 1, channels.groups, 0, 0, 1};
      blocks = cut_channels(this->channels, 1, kDepthwiseChannels);
      for (Block& block : blocks) block.inputs = block.outputs;
    } else {
      blocks = cut_channels(channels, most_inputs, kBlockOutputs);
    }
    for (const Block& block : blocks) {
      pitch = std::max(pitch, block.inputs.size());
      most_terms = std::max(most_terms, terms_per_tap(block));
      most_columns = std::max(most_columns, columns(block));
    }
    if (is_lanewise()) pitch = round_up(pitch, kLanes);
    // Rows a multiple of 1 KiB apart would crowd into a few sets of the cache.
    if (pitch % 256 == 0) pitch += kLineFloats;
  }

  bool is_lanewise() const { return lanes != Lanes::kOutputs; }
  Index inputs_per_term() const { return lanes == Lanes::kOutputs ? 1 : kLanes; }
  Index outputs_per_column() const { return lanes == Lanes::kInputs ? 1 : kLanes; }

  Index terms_per_tap(const Block& block) const {
    return lanes == Lanes::kGroups ? 1 : ceil_div(block.inputs.size(), inputs_per_term());
  }
  Index columns(const Block& block) const {
    return ceil_div(block.outputs.size(), outputs_per_column());
  }

  // Calls body(columns, offset of their input in a voxel) for each panel.
  template <typename Body>
  void for_each_panel(const Block& block, const Body& body) const {
    const bool own_inputs = lanes == Lanes::kGroups;
    const Index total = columns(block), panels = own_inputs ? total : panel_count(total);
    for (Index panel = 0; panel < panels; ++panel) {
      body(part_of(total, panels, panel), own_inputs ? panel * kLanes : 0);
    }
  }

  // Lists each term's offset in the copy of a box.
  Index list_terms(const Stage& stage, const Block& block, Index* offsets) const {
    const Index terms = terms_per_tap(block), step = inputs_per_term();
    Index count = 0;
    for (const Stage::Tap& tap : stage.taps()) {
      for (Index term = 0; term < terms; ++term) offsets[count++] = tap.input + term * step;
    }
    return count;
  }

  // Calls body(offset in the panels, WeightLanes) for each column of some terms. A panel has
  // `panel_rows` rows, and the first of `terms` is its first.
  template <typename Body>
  void for_each_weight(const Stage& stage, const Block& block, Range terms, Index panel_rows,
                       const Body& body) const {
    const bool across_inputs = lanes == Lanes::kInputs;
    const Index term_pitch = inputs_per_term() * channels.input_pitch;
    const Index column_pitch = outputs_per_column() * channels.output_pitch;
    const Index lane_pitch = across_inputs ? channels.input_pitch : channels.output_pitch;
    // Where each column starts in the panels, and the distance between its rows.
    Index firsts[kBlockOutputs], pitches[kBlockOutputs];
    for_each_panel(block, [&](Range panel, Index) {
      for (Index column = panel.first; column < panel.end; ++column) {
        firsts[column] = (panel.first * panel_rows + column - panel.first) * kLanes;
        pitches[column] = panel.size() * kLanes;
      }
    });
    const Index total = columns(block), inputs = block.inputs.size(),
                outputs = block.outputs.size();
    for_each_tap(stage, block, terms, [&](Index weights, Range own, Index row) {
      const auto visit = [&](Index term, Index column) LAYERKIT_INLINE_LAMBDA {
        body(firsts[column] + (row + term - own.first) * pitches[column],
             WeightLanes{weights + term * term_pitch + column * column_pitch, lane_pitch,
                         across_inputs ? inputs - term * kLanes : outputs - column * kLanes});
      };
      // In the order of the weights in memory.
      if (channels.output_pitch == 1) {
        for (Index term = own.first; term < own.end; ++term) {
          for (Index column = 0; column < total; ++column) visit(term, column);
        }
      } else {
        for (Index column = 0; column < total; ++column) {
          for (Index term = own.first; term < own.end; ++term) visit(term, column);
        }
      }
    });
  }

  void fetch_weights(const Stage& stage, const Block& block, Range terms, const float* weights,
                     Lookahead& lookahead) const {
    for_each_tap(stage, block, terms, [&](Index offset, Range own, Index) {
      const Index first = own.first * inputs_per_term();
      const Index inputs = std::min(own.end * inputs_per_term(), channels.inputs) - first;
      lookahead.add_matrix(weights + offset + first * channels.input_pitch, inputs,
                           channels.input_pitch, block.outputs.size(), channels.output_pitch);
    });
  }

  void multiply_into(const Product& product, Index vectors, float* sums, bool add) const {
    is_lanewise() ? multiply_lanewise_into(product, vectors, sums, add)
                  : conv::multiply_into(product, vectors, sums, add);
  }

  Channels channels;
  Lanes lanes;
  std::vector<Block> blocks;
  // The floats of a voxel in the copy of a box.
  Index pitch = 0;
  Index most_terms = 0, most_columns = 0;

 private:
  // Calls body(offset of its weights, its own terms, their place among `terms`) for each tap.
  template <typename Body>
  void for_each_tap(const Stage& stage, const Block& block, Range terms, const Body& body) const {
    const Index per_tap = terms_per_tap(block);
    for (Index term = terms.first; term < terms.end;) {
      const Index first = term % per_tap, count = std::min(per_tap - first, terms.end - term);
      body(stage.taps()[term / per_tap].weights + block.weight_offset, Range{first, first + count},
           term - terms.first);
      term += count;
    }
  }
};

}  // namespace layerkit::conv
