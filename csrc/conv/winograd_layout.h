// Where Winograd's method keeps its transformed inputs and weights.
#pragma once

#include "conv/tiling.h"
#include "scratch.h"

namespace layerkit::conv {

// An odd number of cache lines, so that a tile's points fall into different sets of the cache.
inline Index point_pitch(Index floats) { return (ceil_div(floats, kLineFloats) | 1) * kLineFloats; }

// Each worker's transformed inputs, as [point][slot][pile][input phase][channel].
class Inputs {
 public:
  Inputs(const Tiling& tiling, Index most_channels, Index workers)
      : tiling_(tiling),
        channel_pitch_(round_up(most_channels, kLanes)),
        pile_pitch_(tiling.input_phases() * channel_pitch_),
        slot_pitch_(tiling.most_piles * pile_pitch_),
        pitch_(point_pitch(tiling.window.slots * slot_pitch_)),
        values_(tiling.scheme->size() * pitch_, workers),
        patches_(tiling.most_piles * tiling.input_phases(), workers) {}

  const float* at_point(Index point, Index worker) const {
    return values_.part(worker) + point * pitch_;
  }

  void transform(const float* input, const Bundle& bundle, Range channels, Index worker) const {
    const Line& stack = tiling_.stack;
    const Index phases = tiling_.input_phases(), count = bundle.piles.size() * phases;
    Patch* patches = patches_.part(worker);
    for (Index index = 0; index < count; ++index) {
      patches[index] = tiling_.input_patch(bundle.piles.first + index / phases, index % phases);
    }
    for (Index slot = 0; slot < tiling_.window.slots; ++slot) {
      float* tiles = values_.part(worker) + slot * slot_pitch_;
      const Index plane = tiling_.input_plane(bundle, slot);
      if (plane < 0) {
        for (Index point = 0; point < tiling_.scheme->size(); ++point) {
          std::fill_n(tiles + point * pitch_, count * channel_pitch_, 0.0f);
        }
        continue;
      }
      for (Index index = 0; index < count; ++index) {
        tiling_.scheme->from_input(input + plane * stack.input_pitch + channels.first,
                                   patches[index], channels.size(), tiles + index * channel_pitch_,
                                   pitch_);
      }
    }
  }

  // Lists the offset of each tile's first input.
  void list_tiles(const Bundle& bundle, Index* offsets) const {
    for (Index plane = 0; plane < bundle.planes.size(); ++plane) {
      for (Index pile = 0; pile < bundle.piles.size(); ++pile) {
        *offsets++ = plane * tiling_.window.output_step * slot_pitch_ + pile * pile_pitch_;
      }
    }
  }

  // Lists the offset of each term: a stacked tap, an input phase and a channel.
  void list_terms(Index channels, Index* offsets) const {
    for (Index tap = 0; tap < tiling_.stack.taps; ++tap) {
      for (Index phase = 0; phase < tiling_.input_phases(); ++phase) {
        const Index first = tap * tiling_.window.tap_step * slot_pitch_ + phase * channel_pitch_;
        for (Index channel = 0; channel < channels; ++channel) *offsets++ = first + channel;
      }
    }
  }

 private:
  const Tiling& tiling_;
  Index channel_pitch_, pile_pitch_, slot_pitch_, pitch_;
  Scratch<> values_;
  Scratch<Patch> patches_;
};

inline Index count_terms(const Tiling& tiling, Index inputs) {
  return tiling.stack.taps * tiling.input_phases() * inputs;
}

inline Index count_vectors(const Block& block) { return ceil_div(block.outputs.size(), kLanes); }

// Cuts the outputs of a block into panels.
inline std::vector<Block> panels_of(const Block& block, const Channels& channels) {
  std::vector<Block> panels;
  const Index vectors = count_vectors(block), count = panel_count(vectors);
  for (Index index = 0; index < count; ++index) {
    const Range part = part_of(vectors, count, index);
    const Index first = block.outputs.first + part.first * kLanes;
    panels.push_back({block.inputs,
                      {first, std::min(first + part.size() * kLanes, block.outputs.end)},
                      block.weight_offset + part.first * kLanes * channels.output_pitch});
  }
  return panels;
}

// Calls body(offset among the weights of one point, TapPatch) for the terms of one stacked tap.
template <typename Body>
void for_each_weight(const Tiling& tiling, const Channels& channels, const Block& panel, Index tap,
                     const Body& body) {
  constexpr Index kInputsAhead = 3;
  const Index vectors = count_vectors(panel);
  Index at = tap * tiling.input_phases() * panel.inputs.size() * vectors * kLanes;
  for (Index phase = 0; phase < tiling.input_phases(); ++phase) {
    TapPatch patch = tiling.tap_patch(tap, phase);
    const Index first = patch.lanes.offset + panel.weight_offset;
    for (Index input = 0; input < panel.inputs.size(); ++input) {
      for (Index output = 0; output < vectors * kLanes; output += kLanes, at += kLanes) {
        patch.lanes = {first + input * channels.input_pitch + output * channels.output_pitch,
                       channels.output_pitch, panel.outputs.size() - output};
        // Lanes that are gathered lie in lines of their own, and these are fetched in turn.
        patch.ahead = channels.output_pitch == 1
                          ? kInputsAhead * channels.input_pitch
                          : input % kLanes * channels.output_pitch + kLineFloats;
        body(at, patch);
      }
    }
  }
}

inline void list_output_patches(const Tiling& tiling, const Bundle& bundle, Patch* patches) {
  const Index piles = bundle.piles.size();
  for (Index pile = 0; pile < piles; ++pile) {
    Patch patch = tiling.output_patch(bundle.piles.first + pile);
    patch.offset += bundle.planes.first * tiling.stack.output_pitch;
    for (Index plane = 0; plane < bundle.planes.size(); ++plane) {
      patches[plane * piles + pile] = patch;
      patch.offset += tiling.stack.output_pitch;
    }
  }
}

}  // namespace layerkit::conv
