#include "conv/winograd/pack.h"

namespace layerkit::conv::winograd {
namespace {

// Calls body(offset among the panel's weights at one point, TapTile) for each vector of each term.
template <typename Body>
void for_each_vector(const WeightBlock& block, const Body& body) {
  constexpr Index kInputsAhead = 3;
  const Channels channels = block.channels;
  const ChannelBlock panel = block.panel;
  const Index phases = block.tiling.input_phases(), width = panel.output_vectors() * kLanes;
  Index at = block.tap * phases * panel.inputs.size() * width;
  for (Index phase = 0; phase < phases; ++phase) {
    TapTile tile = block.tiling.tap_tile(block.tap, phase);
    const Index first = tile.lanes.offset + panel.weight_offset;
    for (Index input = 0; input < panel.inputs.size(); ++input) {
      for (Index output = 0; output < width; output += kLanes, at += kLanes) {
        tile.lanes = {first + input * channels.input_pitch + output * channels.output_pitch,
                      channels.output_pitch, panel.outputs.size() - output};
        // Lanes that are gathered lie in cache lines of their own, and these are fetched in turn.
        tile.ahead = channels.output_pitch == 1
                         ? kInputsAhead * channels.input_pitch
                         : input % kLanes * channels.output_pitch + kLineFloats;
        body(at, tile);
      }
    }
  }
}

}  // namespace

void PackedInputs::pack(VoxelReader input, const TileBlock& block, Range channels,
                        Index worker) const {
  const Scheme& scheme = *tiling_.scheme;
  const Index phases = tiling_.input_phases(), count = block.tiles.size() * phases;
  VoxelTile* tiles = tiles_.part(worker);
  for (Index index = 0; index < count; ++index) {
    tiles[index] = tiling_.input_tile(block.tiles.first + index / phases, index % phases);
  }
  for (Index place = 0; place < tiling_.packed_planes.length; ++place) {
    float* packed = values_.part(worker) + place * layout_.plane_pitch;
    const Index plane = tiling_.input_plane(block, place);
    if (plane < 0) {
      for (Index point = 0; point < scheme.size(); ++point) {
        std::fill_n(packed + point * layout_.point_pitch, count * layout_.phase_pitch, 0.0f);
      }
      continue;
    }
    const VoxelReader from =
        input.from_voxel(plane * tiling_.untiled.input_pitch).from_channel(channels.first);
    for (Index index = 0; index < count; ++index) {
      scheme.from_input(from, tiles[index], channels.size(), packed + index * layout_.phase_pitch,
                        layout_.point_pitch);
    }
  }
}

void PackedInputs::list_tiles(const TileBlock& block, Index* offsets) const {
  const Index planes = block.planes.size(), tiles = block.tiles.size();
  const Index plane_step = tiling_.packed_planes.output_step * layout_.plane_pitch;
  const Index tile_step = layout_.tile_pitch;
  for (Index plane = 0; plane < planes; ++plane) {
    for (Index tile = 0; tile < tiles; ++tile) *offsets++ = plane * plane_step + tile * tile_step;
  }
}

void PackedInputs::list_terms(Index channels, Index* offsets) const {
  const Index tap_step = tiling_.packed_planes.tap_step * layout_.plane_pitch;
  for (Index tap = 0; tap < tiling_.untiled.taps; ++tap) {
    for (Index phase = 0; phase < tiling_.input_phases(); ++phase) {
      const Index first = tap * tap_step + phase * layout_.phase_pitch;
      for (Index channel = 0; channel < channels; ++channel) *offsets++ = first + channel;
    }
  }
}

void pack_weights(const WeightBlock& block, WeightReader weights, float* packed,
                  Index point_pitch) {
  for_each_vector(block, [&](Index at, const TapTile& tile) {
    block.tiling.scheme->from_weights(weights, tile, packed + at, point_pitch);
  });
}

void unpack_weights(const WeightBlock& block, const float* sums, Index point_pitch,
                    WeightWriter weights) {
  for_each_vector(block, [&](Index at, const TapTile& tile) {
    block.tiling.scheme->to_weights(sums + at, point_pitch, weights, tile);
  });
}

}  // namespace layerkit::conv::winograd
