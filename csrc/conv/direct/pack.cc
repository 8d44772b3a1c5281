#include "conv/direct/pack.h"

namespace layerkit::conv::direct {
namespace {

// Whole vectors: like every store of pack_axis, it may run into a later voxel, which is written
// later. The padding of a line is too short to repay a call of memset.
LAYERKIT_INLINE void zero_vectors(float* to, Index count) {
  for (float* const end = to + count; to < end;) store(advance(to, kLanes), Vec{});
}

template <size_t kAxis>
void pack_axis(const InputLayout& layout, const VoxelReader input, const Box& box, Index channels,
               float* packed) {
  const Axis& axis = layout.phase.axes[kAxis];
  const PackedAxis places = layout.axes[kAxis];
  const Index pitch = layout.pitches[kAxis], origin = axis.origin + box[kAxis].first * axis.stride;
  // A line of whole voxels is one copy.
  if (kAxis + 1 == kAxes && places.is_dense && pitch == channels && pitch == axis.input_pitch) {
    const Range real = inside(origin, 1, places.length, axis.input_size);
    const Index first = real.first * pitch, end = real.end * pitch;
    zero_vectors(packed, first);
    if (end > first) input.copy_voxels(origin * pitch + first, end - first, packed + first);
    zero_vectors(packed + end, places.length * pitch - end);
    return;
  }
  for (Index place = 0; place < places.length; ++place, packed += pitch) {
    const Index at = origin + places.input(place);
    if (at < 0 || at >= axis.input_size) {
      std::fill_n(packed, pitch, 0.0f);
    } else if constexpr (kAxis + 1 < kAxes) {
      pack_axis<kAxis + 1>(layout, input.from_voxel(at * axis.input_pitch), box, channels, packed);
    } else {
      for (Index channel = 0; channel < channels; channel += kLanes) {
        store(packed + channel, input.load(at * axis.input_pitch, channel, channels - channel));
      }
    }
  }
}

// Calls body(offset of its weights, its own terms, their place in the block) for each tap.
template <typename Body>
void for_each_tap(const WeightBlock& block, const Body& body) {
  const Index per_tap = block.layout.terms_per_tap(block.channels);
  for (Index term = block.terms.first; term < block.terms.end;) {
    const Index first = term % per_tap, count = std::min(per_tap - first, block.terms.end - term);
    body(block.input.taps[term / per_tap].weights + block.channels.weight_offset,
         Range{first, first + count}, term - block.terms.first);
    term += count;
  }
}

// Calls body(offset in the panels, WeightLanes) for each column of each term, in the order of the
// weights in memory.
template <typename Body>
void for_each_vector(const WeightBlock& block, Index panel_rows, const Body& body) {
  const ChannelLayout& layout = block.layout;
  const Channels& channels = layout.channels;
  const bool across_inputs = layout.lanes == Lanes::kInputs;
  const Index term_pitch = layout.inputs_per_term() * channels.input_pitch;
  const Index column_pitch = layout.outputs_per_column() * channels.output_pitch;
  const Index lane_pitch = across_inputs ? channels.input_pitch : channels.output_pitch;
  // Where each column starts in the panels, and the distance between its rows.
  Index firsts[ChannelLayout::kBlockOutputs], pitches[ChannelLayout::kBlockOutputs];
  for (Index index = 0; index < layout.panels(block.channels); ++index) {
    const Range own = layout.panel(block.channels, index).columns;
    for (Index column = own.first; column < own.end; ++column) {
      firsts[column] = (own.first * panel_rows + column - own.first) * kLanes;
      pitches[column] = own.size() * kLanes;
    }
  }
  const Index columns = layout.columns(block.channels);
  const Index inputs = block.channels.inputs.size(), outputs = block.channels.outputs.size();
  for_each_tap(block, [&](Index weights, Range own, Index row) {
    const auto visit = [&](Index term, Index column) LAYERKIT_INLINE_LAMBDA {
      body(firsts[column] + (row + term - own.first) * pitches[column],
           WeightLanes{weights + term * term_pitch + column * column_pitch, lane_pitch,
                       across_inputs ? inputs - term * kLanes : outputs - column * kLanes});
    };
    if (channels.output_pitch == 1) {
      for (Index term = own.first; term < own.end; ++term) {
        for (Index column = 0; column < columns; ++column) visit(term, column);
      }
    } else {
      for (Index column = 0; column < columns; ++column) {
        for (Index term = own.first; term < own.end; ++term) visit(term, column);
      }
    }
  });
}

void enqueue_voxels(VoxelReader volume, const Phase& phase, Index Axis::* pitch, const Box& box,
                    Range channels, PrefetchQueue& queue) {
  const auto at = [&](size_t axis, Index index) { return index * (phase.axes[axis].*pitch); };
  if (box[3].size() <= 0) return;
  for (Index n = box[0].first; n < box[0].end; ++n) {
    for (Index d = box[1].first; d < box[1].end; ++d) {
      for (Index h = box[2].first; h < box[2].end; ++h) {
        const Index first = at(0, n) + at(1, d) + at(2, h) + at(3, box[3].first) + channels.first;
        queue.add_matrix(volume, first, box[3].size(), at(3, 1), channels.size(), 1);
      }
    }
  }
}

}  // namespace

void pack_inputs(const InputLayout& layout, VoxelReader input, const Box& box, Range channels,
                 float* packed) {
  pack_axis<0>(layout, input.from_channel(channels.first), box, channels.size(), packed);
}

void pack_output_gradient(const ChannelLayout& layout, const ChannelBlock& block,
                          const Panel& panel, VoxelReader gradient, const Index* voxels,
                          Index count, float* packed) {
  const VoxelReader own = gradient.from_channel(panel.output_channel);
  const Index columns = panel.columns.size(), channels = block.outputs.end - panel.output_channel;
  const bool broadcasts = layout.lanes == Lanes::kInputs;
  for (Index index = 0; index < count; ++index) {
    const Index voxel = voxels[index];
    for (Index column = 0; column < columns; ++column, packed += kLanes) {
      store(packed, broadcasts ? own.broadcast(voxel, column)
                               : own.load(voxel, column * kLanes, channels - column * kLanes));
    }
  }
}

void pack_weights(const WeightBlock& block, WeightReader weights, float* packed) {
  for_each_vector(block, block.terms.size(),
                  [=](Index at, WeightLanes lanes)
                      LAYERKIT_INLINE_LAMBDA { store(packed + at, weights.load(lanes)); });
}

void unpack_weights(const WeightBlock& block, const float* sums, Index panel_rows,
                    WeightWriter weights) {
  for_each_vector(block, panel_rows, [=](Index at, WeightLanes lanes) LAYERKIT_INLINE_LAMBDA {
    weights.store(lanes, load(sums + at));
  });
}

void enqueue_box(const InputLayout& layout, const Box& box, const ChannelBlock& block,
                 const GradientArrays& arrays, PrefetchQueue& queue) {
  const Phase& phase = layout.phase;
  Box reads;
  for (size_t axis = 0; axis < kAxes; ++axis) {
    const Axis& along = phase.axes[axis];
    const Index first = along.origin + box[axis].first * along.stride;
    // Along a sparse axis, most of what would be fetched is not read.
    const Index count = layout.axes[axis].is_dense ? layout.axes[axis].length : 0;
    reads[axis] = {std::max<Index>(first, 0), std::min(first + count, along.input_size)};
  }
  enqueue_voxels(arrays.input, phase, &Axis::input_pitch, reads, block.inputs, queue);
  enqueue_voxels(arrays.output_gradient.from_voxel(phase.output_offset), phase, &Axis::output_pitch,
                 box, block.outputs, queue);
}

template <typename Weights>
void enqueue_weights(const WeightBlock& block, Weights weights, PrefetchQueue& queue) {
  const Channels& channels = block.layout.channels;
  const Index per_term = block.layout.inputs_per_term();
  for_each_tap(block, [&](Index offset, Range own, Index) {
    const Index first = own.first * per_term, end = std::min(own.end * per_term, channels.inputs);
    queue.add_matrix(weights, offset + first * channels.input_pitch, end - first,
                     channels.input_pitch, block.channels.outputs.size(), channels.output_pitch);
  });
}

template void enqueue_weights(const WeightBlock&, WeightReader, PrefetchQueue&);
template void enqueue_weights(const WeightBlock&, WeightWriter, PrefetchQueue&);

}  // namespace layerkit::conv::direct
