#include "conv/direct/channel_layout.h"

namespace layerkit::conv::direct {

ChannelLayout::ChannelLayout(const Channels& given, Lanes lanes, Index most_inputs,
                             Index most_outputs)
    : channels(given), lanes(lanes) {
  if (lanes == Lanes::kGroups) {
    channels = {1, 1, given.groups, 0, 0, 1};
    blocks = cut_channels(channels, 1, kBlockGroups);
    for (ChannelBlock& block : blocks) block.inputs = block.outputs;
  } else {
    blocks = cut_channels(channels, most_inputs, most_outputs);
  }
  for (const ChannelBlock& block : blocks) {
    voxel_pitch = std::max(voxel_pitch, block.inputs.size());
    most_terms_per_tap = std::max(most_terms_per_tap, terms_per_tap(block));
    most_columns = std::max(most_columns, columns(block));
  }
  if (is_lanewise()) voxel_pitch = round_up(voxel_pitch, kLanes);
  voxel_pitch = uncrowded(voxel_pitch);
}

Index ChannelLayout::list_terms(const InputLayout& input, const ChannelBlock& block,
                                Index* offsets) const {
  const Index terms = terms_per_tap(block), step = inputs_per_term();
  Index count = 0;
  for (const InputLayout::Tap& tap : input.taps) {
    for (Index term = 0; term < terms; ++term) offsets[count++] = tap.input + term * step;
  }
  return count;
}

}  // namespace layerkit::conv::direct
