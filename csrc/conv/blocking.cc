#include "conv/blocking.h"

namespace layerkit::conv {
namespace {

std::vector<Range> cut(Index channels, Index most) {
  // Two vectors at a time, where possible, so that no panel is left with one.
  const Index unit = channels > 4 * kLanes && most % (2 * kLanes) == 0 ? 2 * kLanes : kLanes;
  const Index units = ceil_div(channels, unit), count = std::min(ceil_div(channels, most), units);
  std::vector<Range> ranges(count);
  for (Index index = 0; index < count; ++index) {
    const Range part = part_of(units, count, index);
    ranges[index] = {part.first * unit, std::min(part.end * unit, channels)};
  }
  return ranges;
}

}  // namespace

std::vector<ChannelBlock> cut_channels(const Channels& channels, Index most_inputs,
                                       Index most_outputs) {
  const auto input_cuts = cut(channels.inputs, most_inputs);
  const auto output_cuts = cut(channels.outputs, most_outputs);
  std::vector<ChannelBlock> blocks;
  for (Index group = 0; group < channels.groups; ++group) {
    const Index input = group * channels.inputs, output = group * channels.outputs;
    for (const Range& in : input_cuts) {
      for (const Range& out : output_cuts) {
        blocks.push_back({{input + in.first, input + in.end},
                          {output + out.first, output + out.end},
                          group * channels.group_pitch + in.first * channels.input_pitch +
                              out.first * channels.output_pitch});
      }
    }
  }
  return blocks;
}

std::vector<Range> guided_ranges(Index count, Index threads) {
  std::vector<Range> ranges;
  // Every thread's share has equally many.
  const Index shares = std::min(threads, count), halvings = 63 - __builtin_clzll(count / shares);
  for (Index share = 0; share < shares; ++share) {
    Range left = part_of(count, shares, share);
    for (Index step = 0; step < halvings; ++step, left.first = ranges.back().end) {
      ranges.push_back({left.first, left.first + left.size() / 2});
    }
    ranges.push_back(left);
  }
  return ranges;
}

}  // namespace layerkit::conv
