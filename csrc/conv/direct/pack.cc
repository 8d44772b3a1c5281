#include "conv/direct/pack.h"

namespace layerkit::conv::direct {
namespace {

// Like every store here, those of a voxel may run into a later one, which is written later.
void pack_line(const InputLayout& layout, const VoxelReader& input, Index offset, Index origin,
               Range channels, float* packed) {
  const Axis& axis = layout.phase.axes[3];
  const PackedAxis& places = layout.axes[3];
  // A sparse axis has a run of places for each tap.
  const Index length = places.is_dense ? places.length : places.outputs;
  const Index step = places.is_dense ? 1 : axis.stride, pitch = layout.pitches[3];
  for (Index place = 0; place < places.length; place += length, origin += axis.dilation) {
    const Range real = inside(origin, step, length, axis.input_size);
    float* run = packed + place * pitch;
    zero_vectors(run, real.first * pitch);
    if (real.size() > 0) {
      const Index first = offset + (origin + real.first * step) * axis.input_pitch;
      input.read({first, 1, 0, real.size(), step * axis.input_pitch}, channels,
                 {run + real.first * pitch, 0, pitch});
    }
    zero_vectors(run + real.end * pitch, (length - real.end) * pitch);
  }
}

template <size_t kAxis>
void pack_axis(const InputLayout& layout, const VoxelReader& input, Index offset, const Box& box,
               Range channels, float* packed) {
  const Axis& axis = layout.phase.axes[kAxis];
  const Index pitch = layout.pitches[kAxis], origin = axis.origin + box[kAxis].first * axis.stride;
  if constexpr (kAxis + 1 == kAxes) {
    pack_line(layout, input, offset, origin, channels, packed);
  } else {
    for (Index place = 0; place < layout.axes[kAxis].length; ++place, packed += pitch) {
      const Index at = origin + layout.axes[kAxis].input(place);
      if (at < 0 || at >= axis.input_size) {
        std::fill_n(packed, pitch, 0.0f);
      } else {
        pack_axis<kAxis + 1>(layout, input, offset + at * axis.input_pitch, box, channels, packed);
      }
    }
  }
}

// Rearranges each packed voxel as [input of a group][output], so that a lane meets its own group.
// All blocks get the widest one's layout, since they share one list of terms.
void spread_groups(const ChannelLayout& layout, const ChannelBlock& block, float* packed,
                   Index size) {
  constexpr Index kMostVectors =
      std::max(ChannelLayout::kBlockGroups / kLanes, ChannelLayout::kMostGroupInputs);
  const Index inputs = layout.channels.inputs, columns = layout.most_columns;
  const Index vectors = inputs * columns;
  // Which float of a voxel each lane takes. They ascend, so the first and the last bound them.
  IntVec sources[kMostVectors];
  Range spans[kMostVectors];
  for (Index vector = 0; vector < vectors; ++vector) {
    for (Index lane = 0; lane < kLanes; ++lane) {
      const Index output =
          std::min(block.outputs.first + vector % columns * kLanes + lane, block.outputs.end - 1);
      sources[vector][lane] =
          output / layout.group_outputs * inputs + vector / columns - block.inputs.first;
    }
    spans[vector] = {sources[vector][0] / kLanes, sources[vector][kLanes - 1] / kLanes + 1};
  }
  const Index pitch = layout.voxel_pitch;
  for (float* const end = packed + size; packed < end; packed += pitch) {
    Vec results[kMostVectors];
    for (Index vector = 0; vector < vectors; ++vector) {
      const IntVec source = sources[vector];
      Vec result = permuted(load(packed + spans[vector].first * kLanes), source);
      for (Index from = spans[vector].first + 1; from < spans[vector].end; ++from) {
        const Vec later = permuted(load(packed + from * kLanes), source);
        result = source >= int32_t(from * kLanes) ? later : result;
      }
      results[vector] = result;
    }
    float* to = packed;
    for (Index vector = 0; vector < vectors; ++vector) store(advance(to, kLanes), results[vector]);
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

// Calls body(WeightMatrix, its offset in the panels, the pitch of its rows there) for all weights.
template <typename Body>
void for_each_matrix(const WeightBlock& block, Index panel_rows, const Body& body) {
  const ChannelLayout& layout = block.layout;
  const Index input_pitch = layout.channels.input_pitch,
              output_pitch = layout.channels.output_pitch;
  const Index inputs = block.channels.inputs.size(), outputs = block.channels.outputs.size();
  for_each_tap(block, [&](Index weights, Range own, Index row) {
    for (Index index = 0; index < layout.panels(block.channels); ++index) {
      const Range columns = layout.panel(block.channels, index).columns;
      const Index width = columns.size() * kLanes;
      const Index output = columns.first * layout.outputs_per_column();
      const Index first = weights + output * output_pitch;
      const Index at = columns.first * panel_rows * kLanes + row * width;
      if (layout.lanes != Lanes::kInputs) {
        body({first + own.first * input_pitch, own.size(), input_pitch,
              std::min(width, outputs - output), output_pitch},
             at, width);
        continue;
      }
      for (Index term = own.first; term < own.end; ++term) {
        body({first + term * kLanes * input_pitch, columns.size(), output_pitch,
              std::min(kLanes, inputs - term * kLanes), input_pitch},
             at + (term - own.first) * width, kLanes);
      }
    }
  });
}

template <typename Volume>
void enqueue_voxels(const Volume& volume, Index offset, const Phase& phase, Index Axis::* pitch,
                    const Box& box, Range channels, PrefetchQueue& queue) {
  const auto at = [&](size_t axis, Index index) { return index * (phase.axes[axis].*pitch); };
  if (box[3].size() <= 0) return;
  for (Index n = box[0].first; n < box[0].end; ++n) {
    for (Index d = box[1].first; d < box[1].end; ++d) {
      for (Index h = box[2].first; h < box[2].end; ++h) {
        const Index first =
            offset + at(0, n) + at(1, d) + at(2, h) + at(3, box[3].first) + channels.first;
        queue.add_matrix(volume, first, box[3].size(), at(3, 1), channels.size(), 1);
      }
    }
  }
}

}  // namespace

void pack_inputs(const ChannelLayout& channels, const InputLayout& layout, const VoxelReader& input,
                 const Box& box, const ChannelBlock& block, float* packed) {
  pack_axis<0>(layout, input, 0, box, block.inputs, packed);
  if (channels.lanes == Lanes::kGroups && channels.channels.inputs * channels.group_outputs > 1) {
    spread_groups(channels, block, packed, layout.size());
  }
}

void pack_output_gradient(const ChannelLayout& layout, Range channels, const VoxelReader& gradient,
                          const VoxelList& voxels, Range steps, float* packed) {
  const Index columns = ceil_div(channels.size(), layout.outputs_per_column());
  const Index pitch = columns * kLanes;
  for (Index step = steps.first; step < steps.end;) {
    const Index count = std::min(voxels.line - step % voxels.line, steps.end - step);
    gradient.read({voxels.offsets[step], 1, 0, count, voxels.pitch}, channels,
                  {packed + (step - steps.first) * pitch, 0, pitch});
    step += count;
  }
  if (layout.lanes != Lanes::kInputs) return;
  for (Index left = steps.size(); left > 0; --left, packed += pitch) {
    for (Index column = columns; column-- > 0;) {
      store(packed + column * kLanes, splat(packed[column]));
    }
  }
}

void pack_weights(const WeightBlock& block, const WeightReader& weights, float* packed) {
  for_each_matrix(block, block.terms.size(), [&](WeightMatrix matrix, Index at, Index pitch) {
    weights.read(matrix, packed + at, pitch);
  });
}

void unpack_weights(const WeightBlock& block, const float* sums, Index panel_rows,
                    const WeightWriter& weights) {
  for_each_matrix(block, panel_rows, [&](WeightMatrix matrix, Index at, Index pitch) {
    weights.write(matrix, sums + at, pitch);
  });
}

void enqueue_inputs(const InputLayout& layout, const VoxelReader& input, const Box& box,
                    Range channels, PrefetchQueue& queue) {
  Box reads;
  for (size_t axis = 0; axis < kAxes; ++axis) {
    const Axis& along = layout.phase.axes[axis];
    const Index first = along.origin + box[axis].first * along.stride;
    // Along a sparse axis, most of what would be fetched is not read.
    const Index count = layout.axes[axis].is_dense ? layout.axes[axis].length : 0;
    reads[axis] = {std::max<Index>(first, 0), std::min(first + count, along.input_size)};
  }
  enqueue_voxels(input, 0, layout.phase, &Axis::input_pitch, reads, channels, queue);
}

void enqueue_output_gradient(const Phase& phase, const VoxelReader& gradient, const Box& box,
                             Range channels, PrefetchQueue& queue) {
  enqueue_voxels(gradient, phase.output_offset, phase, &Axis::output_pitch, box, channels, queue);
}

template <typename Weights>
void enqueue_weights(const WeightBlock& block, const Weights& weights, PrefetchQueue& queue) {
  const Channels& channels = block.layout.channels;
  const Index per_term = block.layout.lanes == Lanes::kInputs ? kLanes : 1;
  for_each_tap(block, [&](Index offset, Range own, Index) {
    const Index first = own.first * per_term, end = std::min(own.end * per_term, channels.inputs);
    queue.add_matrix(weights, offset + first * channels.input_pitch, end - first,
                     channels.input_pitch, block.channels.outputs.size(), channels.output_pitch);
  });
}

template void enqueue_weights(const WeightBlock&, const WeightReader&, PrefetchQueue&);
template void enqueue_weights(const WeightBlock&, const WeightWriter&, PrefetchQueue&);

}  // namespace layerkit::conv::direct
