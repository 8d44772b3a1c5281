// How the direct method maps channels to the lanes, terms and columns of its GEMM.
//
// A term is a tap with one input channel, or with a vector of them. A column is a vector of output
// channels, or a single one.
#pragma once

#include "conv/direct/boxes.h"
#include "gemm/indirect.h"

namespace layerkit::conv::direct {

// What the lanes of a vector hold.
enum class Lanes {
  kOutputs,  // Output channels; an input is broadcast to all.
  kInputs,   // Input channels, where outputs are too few; the lanes are summed at the end.
  kGroups,   // Outputs of several narrow groups, each beside its own input: as if depthwise.
};

// The most output channels in a block.
constexpr Index kMostBlockOutputs = 128;

struct Panel {
  Range columns;
  // Its channels in the output array.
  Range outputs;
  // Its first channel in the packed inputs.
  Index input_channel;
};

struct ChannelLayout {
  // With Lanes::kGroups: the most outputs in a block, and the most inputs of a group.
  static constexpr Index kBlockGroups = 64, kMostGroupInputs = 8;

  // A block gets at most so many channels.
  ChannelLayout(const Channels& channels, Lanes lanes, Index most_inputs, Index most_outputs);

  bool is_lanewise() const { return lanes != Lanes::kOutputs; }
  Index inputs_per_term() const { return lanes == Lanes::kOutputs ? 1 : kLanes; }
  Index outputs_per_column() const { return lanes == Lanes::kInputs ? 1 : kLanes; }

  Index terms_per_tap(const ChannelBlock& block) const {
    return lanes == Lanes::kGroups ? channels.inputs
                                   : ceil_div(block.inputs.size(), inputs_per_term());
  }
  Index columns(const ChannelBlock& block) const {
    return ceil_div(block.outputs.size(), outputs_per_column());
  }

  // In a depthwise convolution each column has inputs of its own, and so is a panel of its own.
  Index panels(const ChannelBlock& block) const {
    return lanes == Lanes::kGroups ? columns(block) : panel_count(columns(block));
  }
  Panel panel(const ChannelBlock& block, Index index) const {
    return panels(block, {index, index + 1});
  }
  // Some neighbours, as one.
  Panel panels(const ChannelBlock& block, Range indices) const {
    const Index count = panels(block), all = columns(block);
    const Range own{all * indices.first / count, all * indices.end / count};
    const auto channel = [&](Index column) {
      return std::min(block.outputs.first + column * outputs_per_column(), block.outputs.end);
    };
    return {own,
            {channel(own.first), channel(own.end)},
            lanes == Lanes::kGroups ? own.first * kLanes : 0};
  }

  // About how many register tiles it takes to multiply so many rows by all of a block's panels.
  Index register_tiles(const ChannelBlock& block, Index rows) const {
    return panels(block) * ceil_div(rows, register_rows(ceil_div(columns(block), panels(block))));
  }

  // Lists each term's offset in the packed inputs. Returns their number.
  Index list_terms(const InputLayout& input, const ChannelBlock& block, Index* offsets) const;

  void multiply_into(const Gemm& gemm, const Panel& panel, Matrix sums, bool add) const {
    is_lanewise() ? multiply_lanewise_into(gemm, panel.columns.size(), sums, add)
                  : layerkit::multiply_into(gemm, panel.columns.size(), sums, add);
  }

  // With Lanes::kGroups, the groups are restated as the outputs of one group.
  Channels channels;
  Lanes lanes;
  // Of one group, before that.
  Index group_outputs;
  std::vector<ChannelBlock> blocks;
  // The floats of a voxel in the packed inputs.
  Index voxel_pitch = 0;
  Index most_terms_per_tap = 0, most_columns = 0;
};

}  // namespace layerkit::conv::direct
