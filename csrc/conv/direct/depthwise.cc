// A depthwise convolution does so little with each input that packing it would take as long.
//
//   task: strips of lines of outputs
//     tile along a line   lists its inputs, with a voxel of zeros for the padding
//       vector of channels
//         line of taps    loads each input once, for all the taps that read it
//
// The register tile is 8 neighbouring outputs, which leaves room for 7 weights.
#include "conv/direct/depthwise.h"

#include "conv/direct/line_cache.h"

namespace layerkit::conv::direct {
namespace {

constexpr int kLineTile = 8, kMostLineTaps = 7, kMostLineStride = 2;
// So many channels of a tile are summed and then stored. A task has about so many multiply-adds.
constexpr Index kStoredChannels = 256, kLineTaskWork = 1 << 18;
// So many floats of a LineCache stay in the second-level cache.
constexpr Index kCachedLineFloats = 48 << 10;

constexpr Index places_of(Index taps, Index stride) { return (kLineTile - 1) * stride + taps; }

struct LineTile {
  // For each line of taps: its places' voxels, and its first weight.
  const float *const *voxels, *const *weights;
  Index lines, tap_pitch;
  // What the next line of outputs will read or write anew, which is fetched meanwhile.
  const char* const* ahead;
  Index voxels_ahead;
};

// The last vector ends with the channels, and so may overlap the one before it.
template <int kTaps, int kStride>
void sum_tile(const LineTile tile, const Range channels, float* sums) {
  constexpr int kPlaces = places_of(kTaps, kStride);
  for (Index first = channels.first; first < channels.end; first += kLanes) {
    const Index channel = std::min(first, channels.end - kLanes);
    for (Index n = 0; first % kLineFloats == 0 && n < tile.voxels_ahead; ++n) {
      __builtin_prefetch(tile.ahead[n] + first * sizeof(float), 0, 2);
    }
    Vec own[kLineTile];
#pragma GCC unroll 8
    for (int n = 0; n < kLineTile; ++n) own[n] = Vec{};
    for (Index line = 0; line < tile.lines; ++line) {
      const float* const* voxels = tile.voxels + line * kPlaces;
      const float* next = tile.weights[line] + channel;
      Vec weights[kTaps];
#pragma GCC unroll 8
      for (int tap = 0; tap < kTaps; ++tap) weights[tap] = load(advance(next, tile.tap_pitch));
#pragma GCC unroll 32
      for (int place = 0; place < kPlaces; ++place) {
        const Vec input = load(voxels[place] + channel);
#pragma GCC unroll 8
        for (int n = 0; n < kLineTile; ++n) {
          const int tap = place - n * kStride;
          if (0 <= tap && tap < kTaps) own[n] += input * weights[tap];
        }
      }
    }
    float* to = sums + channel - channels.first;
    const Index pitch = round_up(channels.size(), kLanes);
#pragma GCC unroll 8
    for (int n = 0; n < kLineTile; ++n) store(advance(to, pitch), own[n]);
  }
}

class Depthwise {
 public:
  Depthwise(const Channels& channels, const Phase& phase, const Arrays& arrays,
            const Workers& workers)
      : channels_(channels.groups), phase_(phase), arrays_(arrays), workers_(workers) {
    as_constant<1, kMostLineTaps>(width_.taps, [&](auto taps) {
      as_constant<1, kMostLineStride>(
          width_.stride, [&](auto stride) { sum_tile_ = sum_tile<decltype(taps)::value, stride>; });
    });
    for (Index d = 0; d < depth_.taps; ++d) {
      for (Index h = 0; h < height_.taps; ++h) {
        weights_.push_back(arrays.weights.in_place() + phase.weight_offset + d * depth_.tap_pitch +
                           h * height_.tap_pitch);
      }
    }
  }

  void run() const {
    const Index tiles = phase_.outputs() / width_.outputs * strips_ * strip_tiles_;
    const Index usual = ceil_div(kLineTaskWork, kLineTile * channels_ * phase_.taps());
    // A thread that takes over another's task must fill its own cache first.
    const Index tasks =
        ceil_div(tiles, std::max(usual, in_place_ ? 1 : height_.taps * strip_tiles_));
    workers_.parallel_for(tasks, [&](Index task, Index worker) {
      const Range own = part_of(tiles, tasks, task);
      for (Index index = own.first / strip_tiles_; index * strip_tiles_ < own.end; ++index) {
        // By plane, then strip, then row.
        const Index h = index % height_.outputs, strip = index / height_.outputs % strips_;
        const Index plane = index / height_.outputs / strips_, first = strip * strip_tiles_;
        const Range all{first, std::min(first + strip_tiles_, line_tiles_)};
        find_lines(plane, h, all, worker);
        const Index skipped = std::max<Index>(own.first - index * strip_tiles_, 0);
        const Index end = std::min(all.end, first + own.end - index * strip_tiles_);
        for (Index tile = first + skipped; tile < end; ++tile) {
          run_tile(plane, h, tile * kLineTile, worker);
        }
      }
      arrays_.output.finish();
    });
  }

 private:
  // The inputs of a line of taps, from the column `first`. Null stands for padding.
  struct Line {
    const float* voxels;
    Index first;
  };

  // Planes count through all samples.
  void find_lines(Index output_plane, Index h, Range tiles, Index worker) const {
    const Axis& samples = phase_.axes[0];
    const Index sample = samples.origin + output_plane / depth_.outputs;
    const Index start = width_.origin + tiles.first * kLineTile * width_.stride;
    const Range real = inside(start, 1, strip_places(tiles.size()), width_.input_size);
    Line* line = lines_.part(worker);
    for (Index i = 0; i < depth_.taps; ++i) {
      for (Index j = 0; j < height_.taps; ++j, ++line) {
        const Index plane =
            depth_.origin + output_plane % depth_.outputs * depth_.stride + i * depth_.dilation;
        const Index row = height_.origin + h * height_.stride + j * height_.dilation;
        *line = {nullptr, start + real.first};
        if (plane < 0 || plane >= depth_.input_size || row < 0 || row >= height_.input_size ||
            real.size() <= 0) {
          continue;
        }
        const Index offset = sample * samples.input_pitch + plane * depth_.input_pitch +
                             row * height_.input_pitch + line->first * channels_;
        const Index slot = i * height_.taps + row / height_.dilation % height_.taps;
        line->voxels =
            in_place_ ? in_place_ + offset : cache_.read(offset, real.size(), slot, worker);
      }
    }
  }

  Index strip_places(Index tiles) const {
    return (tiles - 1) * kLineTile * width_.stride + places_;
  }

  void run_tile(Index plane, Index h, Index w, Index worker) const {
    const Index d = plane % depth_.outputs, sample = plane / depth_.outputs;
    const Axis& samples = phase_.axes[0];
    const Index first = width_.origin + w * width_.stride;
    const Index line_bytes = height_.stride * height_.input_pitch * sizeof(float);
    const Range real = inside(first, 1, places_, width_.input_size);
    const Index fresh_end =
        in_place_ ? std::min(real.end, real.first + kLineTile * width_.stride) : 0;
    const float** voxels = voxels_.part(worker);
    const char** ahead = ahead_.part(worker);
    const Line* line = lines_.part(worker);
    for (Index i = 0; i < depth_.taps; ++i) {
      for (Index j = 0; j < height_.taps; ++j, ++line, voxels += places_) {
        const Range own = line->voxels ? real : Range{0, 0};
        if (own.size() < places_) std::fill_n(voxels, places_, zeros_.data());
        for (Index place = own.first; place < own.end; ++place) {
          voxels[place] = line->voxels + (first + place - line->first) * channels_;
        }
        const bool is_fresh = line->voxels && j + height_.stride >= height_.taps;
        for (Index place = real.first; is_fresh && place < fresh_end; ++place) {
          *ahead++ = reinterpret_cast<const char*>(voxels[place]) + line_bytes;
        }
      }
    }
    const Index offset = phase_.output_offset + sample * samples.output_pitch +
                         d * depth_.output_pitch + h * height_.output_pitch +
                         w * width_.output_pitch;
    const VoxelGrid outputs{offset, 1, 0, std::min<Index>(kLineTile, width_.outputs - w),
                            width_.output_pitch};
    for (Index n = 0; arrays_.output.reads() && n < outputs.columns; ++n) {
      *ahead++ = static_cast<const char*>(
          arrays_.output.address(offset + height_.output_pitch + n * width_.output_pitch));
    }
    const LineTile tile{voxels_.part(worker), weights_.data(),     Index(weights_.size()),
                        width_.tap_pitch,     ahead_.part(worker), ahead - ahead_.part(worker)};
    for (Index channel = 0; channel < channels_;) {
      // The last part is never narrower than a vector.
      const bool is_last = channels_ - channel < kStoredChannels + kLanes;
      const Range own{channel, is_last ? channels_ : channel + kStoredChannels};
      const Index sum_pitch = round_up(own.size(), kLanes);
      sum_tile_(tile, own, sums_.part(worker));
      arrays_.output.write(outputs, own,
                           {sums_.part(worker), outputs.columns * sum_pitch, sum_pitch});
      channel = own.end;
    }
  }

  const Index channels_;
  const Phase& phase_;
  const Arrays& arrays_;
  const Workers& workers_;
  const Axis &depth_ = phase_.axes[1], &height_ = phase_.axes[2], &width_ = phase_.axes[3];
  const Index places_ = places_of(width_.taps, width_.stride);
  const Index line_tiles_ = ceil_div(width_.outputs, kLineTile);
  const float* const in_place_ = arrays_.input.in_place();
  const Index tap_lines_ = depth_.taps * height_.taps;
  // Lines are cut into strips, so that those of all taps fit the cache.
  const Index cached_tiles_ =
      kCachedLineFloats / (tap_lines_ * kLineTile * width_.stride * channels_);
  const Index strip_tiles_ =
      in_place_ ? line_tiles_ : ceil_div(line_tiles_, ceil_div(line_tiles_, cached_tiles_ + 1));
  const Index strips_ = ceil_div(line_tiles_, strip_tiles_);
  const std::vector<float> zeros_ = std::vector<float>(channels_);
  std::vector<const float*> weights_;
  void (*sum_tile_)(LineTile, Range, float*);
  // One part for each worker.
  const LineCache cache_{arrays_.input, channels_, in_place_ ? 0 : tap_lines_,
                         strip_places(strip_tiles_), workers_.count()};
  const Scratch<Line> lines_{tap_lines_, workers_.count()};
  const Scratch<const float*> voxels_{tap_lines_ * places_, workers_.count()};
  const Scratch<const char*> ahead_{(tap_lines_ + 1) * places_, workers_.count()};
  const Scratch<> sums_{kLineTile * (kStoredChannels + kLanes), workers_.count()};
};

bool has_loop(const Phase& phase) {
  const Axis& width = phase.axes[3];
  return phase.taps() > 0 && width.taps <= kMostLineTaps && width.stride <= kMostLineStride &&
         width.dilation == 1 && width.outputs > kLineTile / 2;
}

}  // namespace

bool run_depthwise(const Channels& channels, const std::vector<Phase>& phases, const Arrays& arrays,
                   const Workers& workers) {
  const bool is_depthwise = channels.inputs * channels.outputs == 1 && channels.groups >= kLanes;
  if (!is_depthwise || !arrays.weights.in_place() ||
      !std::all_of(phases.begin(), phases.end(), has_loop)) {
    return false;
  }
  for (const Phase& phase : phases) Depthwise(channels, phase, arrays, workers).run();
  return true;
}

}  // namespace layerkit::conv::direct
