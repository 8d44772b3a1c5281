#include "conv/direct/channel_layout.h"

namespace layerkit::conv::direct {

ChannelLayout::ChannelLayout(const Channels& given, Lanes lanes, Index most_inputs,
                             Index most_outputs)
    : channels(given), lanes(lanes), group_outputs(given.outputs) {
  if (lanes == Lanes::kGroups) {
    const Index pitch = given.outputs == 1 ? given.group_pitch : given.output_pitch;
    channels = {1, given.inputs, given.groups * given.outputs, 0, given.input_pitch, pitch};
    blocks = cut_channels(channels, given.inputs,
                          std::max(kBlockGroups / given.inputs / kLanes, Index{1}) * kLanes);
    for (ChannelBlock& block : blocks) {
      block.inputs = {block.outputs.first / given.outputs * given.inputs,
                      ceil_div(block.outputs.end, given.outputs) * given.inputs};
      voxel_pitch = std::max(voxel_pitch, given.inputs * block.output_vectors() * kLanes);
    }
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
  const Index terms = terms_per_tap(block),
              step = lanes == Lanes::kGroups ? most_columns * kLanes : inputs_per_term();
  Index count = 0;
  for (const InputLayout::Tap& tap : input.taps) {
    for (Index term = 0; term < terms; ++term) offsets[count++] = tap.input + term * step;
  }
  return count;
}

}  // namespace layerkit::conv::direct
