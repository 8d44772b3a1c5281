#include "conv/direct/boxes.h"

namespace layerkit::conv::direct {
namespace {

// With fewer outputs, a box would spend its time reading weights.
constexpr Index kLeastBoxOutputs = 96;
// The aim for a box's packed inputs: 192 KiB, which leave room in a small second-level cache.
constexpr Index kPackedInputFloats = 48 << 10;

Index list_offsets(const Box& box, Index first, const Extents steps, Index* offsets) {
  const Index width = box[3].size();
  Index count = 0;
  for (Index n = 0; n < box[0].size(); ++n) {
    for (Index d = 0; d < box[1].size(); ++d) {
      for (Index h = 0; h < box[2].size(); ++h, count += width) {
        Index offset = first + n * steps[0] + d * steps[1] + h * steps[2];
        for (Index w = 0; w < width; ++w, offset += steps[3]) offsets[count + w] = offset;
      }
    }
  }
  return count;
}

Index packed_voxels(const Phase& phase, const Extents& extents) {
  Index voxels = 1;
  for (size_t axis = 0; axis < kAxes; ++axis) {
    voxels *= PackedAxis(phase.axes[axis], extents[axis]).length;
  }
  return voxels;
}

// The axis whose halves overlap least. Long lines copy faster, so the width goes last.
size_t cheapest_cut(const Phase& phase, const Extents& extents) {
  size_t best = 0;
  double least = __builtin_inf();
  for (size_t axis = 0; axis < kAxes; ++axis) {
    if (extents[axis] == 1) continue;
    const Axis& along = phase.axes[axis];
    const double overlap = std::max<Index>(along.taps - along.stride, 0) + (axis == 3 ? 4 : 0);
    if (overlap / extents[axis] < least) least = overlap / extents[best = axis];
  }
  return best;
}

}  // namespace

InputLayout::InputLayout(const Phase& phase, const Extents& extents, Index voxel_pitch)
    : phase(phase) {
  Index pitch = voxel_pitch;
  for (size_t axis = kAxes; axis-- > 0;) {
    axes[axis] = PackedAxis(phase.axes[axis], extents[axis]);
    pitches[axis] = pitch;
    pitch *= axes[axis].length;
  }
  const Axis &depth = phase.axes[1], &height = phase.axes[2], &width = phase.axes[3];
  const auto step = [&](size_t axis) { return axes[axis].tap_step * pitches[axis]; };
  for (Index d = 0; d < depth.taps; ++d) {
    for (Index h = 0; h < height.taps; ++h) {
      for (Index w = 0; w < width.taps; ++w) {
        taps.push_back({d * step(1) + h * step(2) + w * step(3),
                        phase.weight_offset + d * depth.tap_pitch + h * height.tap_pitch +
                            w * width.tap_pitch});
      }
    }
  }
}

Index InputLayout::list_inputs(const Box& box, Index* offsets) const {
  Extents steps;
  for (size_t axis = 0; axis < kAxes; ++axis) steps[axis] = axes[axis].output_step * pitches[axis];
  return list_offsets(box, 0, steps, offsets);
}

Index InputLayout::list_unpacked_inputs(const Box& box, Index* offsets) const {
  Extents steps;
  Index first = 0;
  for (size_t axis = 0; axis < kAxes; ++axis) {
    const Axis& along = phase.axes[axis];
    steps[axis] = along.stride * along.input_pitch;
    first += along.origin * along.input_pitch + box[axis].first * steps[axis];
  }
  return list_offsets(box, first, steps, offsets);
}

void InputLayout::list_outputs(const Box& box, Index* offsets) const {
  Extents steps;
  Index first = phase.output_offset;
  for (size_t axis = 0; axis < kAxes; ++axis) {
    steps[axis] = phase.axes[axis].output_pitch;
    first += box[axis].first * steps[axis];
  }
  list_offsets(box, first, steps, offsets);
}

Boxes::Boxes(const std::vector<Phase>& phases, Index voxel_pitch, Index most_outputs,
             Index wanted) {
  // The largest phase along every axis stands for all.
  Phase largest = phases[0];
  for (size_t axis = 0; axis < kAxes; ++axis) {
    Axis& along = largest.axes[axis];
    for (const Phase& phase : phases) {
      along.outputs = std::max(along.outputs, phase.axes[axis].outputs);
      along.taps = std::max(along.taps, phase.axes[axis].taps);
    }
    outputs_[axis] = extents_[axis] = along.outputs;
    cuts_[axis] = 1;
  }
  while (volume(extents_) >= 2 * kLeastBoxOutputs &&
         (volume(extents_) > most_outputs || count() < wanted ||
          packed_voxels(largest, extents_) * voxel_pitch > kPackedInputFloats)) {
    const size_t axis = cheapest_cut(largest, extents_);
    cuts_[axis] = ceil_div(outputs_[axis], ceil_div(extents_[axis], 2));
    extents_[axis] = ceil_div(outputs_[axis], cuts_[axis]);
  }
}

Box Boxes::box(Index index, const Phase& phase) const {
  Box result;
  for (size_t axis = kAxes; axis-- > 0; index /= cuts_[axis]) {
    const Range part = part_of(outputs_[axis], cuts_[axis], index % cuts_[axis]);
    result[axis] = {part.first, std::min(part.end, phase.axes[axis].outputs)};
  }
  return result;
}

}  // namespace layerkit::conv::direct
