// The direct method's unit of work: a box of outputs, and a copy of the inputs that it reads.
//
// The copy holds the padding's zeros and stays in the second-level cache, so the inner loop needs
// no bounds, and a tile of rows may run on from one line of voxels to the next.
#pragma once

#include "conv/correlation.h"
#include "conv/lookahead.h"

namespace layerkit::conv {

using Box = std::array<Range, kAxes>;

inline Index volume(const Extents& extents) {
  return extents[0] * extents[1] * extents[2] * extents[3];
}

// The layout of the copy, for boxes of up to `extents`, with `pitch` floats for each voxel.
class Stage {
 public:
  // Its offsets in the copy and in the weights.
  struct Tap {
    Index input, weights;
  };

  Stage(const Phase& phase, const Extents& extents, Index pitch) : phase_(phase), size_(pitch) {
    for (size_t axis = kAxes; axis-- > 0;) {
      windows_[axis] = Window(phase.lines[axis], extents[axis]);
      pitches_[axis] = size_;
      size_ *= windows_[axis].slots;
    }
    const auto& lines = phase.lines;
    const auto step = [&](size_t axis) { return windows_[axis].tap_step * pitches_[axis]; };
    for (Index d = 0; d < lines[1].taps; ++d) {
      for (Index h = 0; h < lines[2].taps; ++h) {
        for (Index w = 0; w < lines[3].taps; ++w) {
          taps_.push_back({d * step(1) + h * step(2) + w * step(3),
                           phase.weight_offset + d * lines[1].tap_pitch + h * lines[2].tap_pitch +
                               w * lines[3].tap_pitch});
        }
      }
    }
  }

  Index size() const { return size_; }
  const Phase& phase() const { return phase_; }
  const std::vector<Tap>& taps() const { return taps_; }

  // Copies some channels of the inputs of `box`. The rest of each voxel is zeroed.
  void fill(float* copy, const float* input, const Box& box, Range channels) const {
    fill_axis<0>(copy, input + channels.first, box, channels.size());
  }

  // Lists, for each output of `box`, the offset of its first input in the copy.
  Index list_inputs(const Box& box, Index* offsets) const {
    Extents steps;
    for (size_t axis = 0; axis < kAxes; ++axis) {
      steps[axis] = windows_[axis].output_step * pitches_[axis];
    }
    return list(box, 0, steps, offsets);
  }

  // Lists, for each output of `box`, its offset in the output.
  void list_outputs(const Box& box, Index* offsets) const {
    Extents steps;
    Index first = phase_.output_offset;
    for (size_t axis = 0; axis < kAxes; ++axis) {
      steps[axis] = phase_.lines[axis].output_pitch;
      first += box[axis].first * steps[axis];
    }
    list(box, first, steps, offsets);
  }

  // Asks for a block's inputs and outputs in `box`.
  void fetch(const Box& box, const Operands& operands, const Block& block,
             Lookahead& lookahead) const {
    Box reads;
    for (size_t axis = 0; axis < kAxes; ++axis) {
      const Line& line = phase_.lines[axis];
      const Index first = line.origin + box[axis].first * line.stride;
      // A sparse window would fetch mostly what is not read.
      const Index count = windows_[axis].is_dense ? windows_[axis].slots : 0;
      reads[axis] = {std::max<Index>(first, 0), std::min(first + count, line.input_size)};
    }
    fetch_voxels(operands.input, reads, &Line::input_pitch, block.inputs, lookahead);
    fetch_voxels(operands.output + phase_.output_offset, box, &Line::output_pitch, block.outputs,
                 lookahead);
  }

 private:
  void fetch_voxels(const float* array, const Box& box, Index Line::* pitch, Range channels,
                    Lookahead& lookahead) const {
    const auto at = [&](size_t axis, Index index) { return index * (phase_.lines[axis].*pitch); };
    if (box[3].size() <= 0) return;
    for (Index n = box[0].first; n < box[0].end; ++n) {
      for (Index d = box[1].first; d < box[1].end; ++d) {
        for (Index h = box[2].first; h < box[2].end; ++h) {
          const Index first = at(0, n) + at(1, d) + at(2, h) + at(3, box[3].first) + channels.first;
          lookahead.add_matrix(array + first, box[3].size(), at(3, 1), channels.size(), 1);
        }
      }
    }
  }

  static Index list(const Box& box, Index first, const Extents steps, Index* offsets) {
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

  template <size_t kAxis>
  void fill_axis(float* copy, const float* input, const Box& box, Index channels) const {
    const Line& line = phase_.lines[kAxis];
    const Window window = windows_[kAxis];
    const Index pitch = pitches_[kAxis], origin = line.origin + box[kAxis].first * line.stride;
    if (kAxis + 1 == kAxes && window.is_dense && pitch == channels && pitch == line.input_pitch) {
      const Range real = inside(origin, 1, window.slots, line.input_size);
      std::fill(copy, copy + real.first * pitch, 0.0f);
      if (real.size() > 0) {
        std::copy_n(input + (origin + real.first) * pitch, real.size() * pitch,
                    copy + real.first * pitch);
      }
      std::fill(copy + real.end * pitch, copy + window.slots * pitch, 0.0f);
      return;
    }
    for (Index slot = 0; slot < window.slots; ++slot, copy += pitch) {
      const Index at = origin + window.input(slot);
      if (at < 0 || at >= line.input_size) {
        std::fill_n(copy, pitch, 0.0f);
      } else if constexpr (kAxis + 1 < kAxes) {
        fill_axis<kAxis + 1>(copy, input + at * line.input_pitch, box, channels);
      } else {
        // A whole vector may run into the next voxel, which is written later.
        for (Index channel = 0; channel < channels; channel += kLanes) {
          store(copy + channel, load(input + at * line.input_pitch + channel, channels - channel));
        }
      }
    }
  }

  Phase phase_;
  std::array<Window, kAxes> windows_;
  Extents pitches_;
  Index size_;
  std::vector<Tap> taps_;
};

// Cuts the outputs of some phases into nearly equal boxes.
class Boxes {
 public:
  // Aims at `wanted` boxes or more, each with at most `most_outputs`.
  Boxes(const std::vector<Phase>& phases, Index pitch, Index most_outputs, Index wanted) {
    // The largest phase along every axis stands for all.
    Phase widest = phases[0];
    for (size_t axis = 0; axis < kAxes; ++axis) {
      Line& line = widest.lines[axis];
      for (const Phase& phase : phases) {
        line.outputs = std::max(line.outputs, phase.lines[axis].outputs);
        line.taps = std::max(line.taps, phase.lines[axis].taps);
      }
      outputs_[axis] = extents_[axis] = line.outputs;
      cuts_[axis] = 1;
    }
    while (volume(extents_) >= 2 * kLeastOutputs &&
           (volume(extents_) > most_outputs || count() < wanted ||
            Stage(widest, extents_, pitch).size() > kStageFloats)) {
      const size_t axis = cheapest_cut(widest);
      extents_[axis] = ceil_div(extents_[axis], 2);
      cuts_[axis] = ceil_div(outputs_[axis], extents_[axis]);
      extents_[axis] = ceil_div(outputs_[axis], cuts_[axis]);
    }
  }

  Index count() const { return volume(cuts_); }
  const Extents& extents() const { return extents_; }

  Box box(Index index, const Phase& phase) const {
    Box result;
    for (size_t axis = kAxes; axis-- > 0; index /= cuts_[axis]) {
      const Range part = part_of(outputs_[axis], cuts_[axis], index % cuts_[axis]);
      result[axis] = {part.first, std::min(part.end, phase.lines[axis].outputs)};
    }
    return result;
  }

 private:
  // With fewer outputs, a box would spend its time reading weights.
  static constexpr Index kLeastOutputs = 96;
  static constexpr Index kStageFloats = 48 << 10;

  // The axis whose halves overlap least. Long lines copy faster, so the width goes last.
  size_t cheapest_cut(const Phase& phase) const {
    size_t best = 0;
    double least = __builtin_inf();
    for (size_t axis = 0; axis < kAxes; ++axis) {
      if (extents_[axis] == 1) continue;
      const Line& line = phase.lines[axis];
      const double overlap = std::max<Index>(line.taps - line.stride, 0) + (axis == 3 ? 4 : 0);
      if (overlap / extents_[axis] < least) least = overlap / extents_[best = axis];
    }
    return best;
  }

  Extents outputs_, extents_, cuts_;
};

}  // namespace layerkit::conv
