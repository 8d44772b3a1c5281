// Max pooling, with channels in the lanes.
//
// It is bound by memory, so a task takes whole rows of windows, in order, and fetches the next
// row's inputs as it goes. The loops go window, channels, taps, with the best values and their taps
// in registers.
#include "elements.h"
#include "geometry.h"

namespace layerkit {
namespace {

// Enough work to outweigh claiming a task.
constexpr Index kTaskFloats = 1 << 15;
// Independent chains of compare and select, which hide each other's latency.
constexpr int kVectorsAtOnce = 4;

template <typename Body>
void for_each_row(const Workers& workers, const Tensor& volume, Index row_work, const Body& body) {
  const Index depth = volume.shape[1], height = volume.shape[2];
  const Index rows = volume.shape[0] * depth * height;
  const Index task_rows = ceil_div(kTaskFloats, row_work);
  workers.parallel_for(ceil_div(rows, task_rows), [&](Index task, Index) {
    for (Index row = task * task_rows; row < std::min(rows, (task + 1) * task_rows); ++row) {
      body(row, row / height / depth, row / height % depth, row % height);
    }
  });
}

Range taps_inside(const WindowAxis& axis, Index output) {
  return inside(axis.input(output, 0), axis.dilation, axis.window, axis.size);
}

// The part of one window that lies inside the input.
struct Window {
  Elements x;
  Index first, first_tap, next_row;
  std::array<Index, 3> counts, pitches, tap_pitches;
};

// Winners travel in float vectors, as bits. The last vector holds only `last_lanes` channels.
template <int kVectors, bool kFindsWinners>
LAYERKIT_INLINE void pool_window(const Window& window, Index channel, Index last_lanes, Elements y,
                                 float* winners, Index at) {
  const auto lanes = [&](int v) { return v + 1 < kVectors ? kLanes : last_lanes; };
  Vec best[kVectors];
  IntVec winner[kVectors];
  unrolled<kVectors>([&](auto v) {
    best[v] = splat(-__builtin_inff());
    winner[v] = IntVec{} + static_cast<int32_t>(window.first_tap);
  });
  for (Index d = 0; d < window.counts[0]; ++d) {
    for (Index h = 0; h < window.counts[1]; ++h) {
      const Index line = window.first + d * window.pitches[0] + h * window.pitches[1] + channel;
      IntVec tap = IntVec{} + static_cast<int32_t>(window.first_tap + d * window.tap_pitches[0] +
                                                   h * window.tap_pitches[1]);
      for (Index w = 0; w < window.counts[2]; ++w, tap += 1) {
        unrolled<kVectors>([&](auto v) LAYERKIT_INLINE_LAMBDA {
          const Index voxel = line + w * window.pitches[2] + v * kLanes;
          if (v * kLanes % 16 == 0) window.x.prefetch(voxel + window.next_row);
          const Vec value = window.x.load(voxel, lanes(v));
          // A tie keeps the earlier tap, and so does a NaN that is already there.
          const IntVec keep = (value <= best[v]) | (best[v] != best[v]);
          best[v] = keep < 0 ? best[v] : value;
          winner[v] = keep < 0 ? winner[v] : tap;
        });
      }
    }
  }
  unrolled<kVectors>([&](auto v) {
    y.store(at + channel + v * kLanes, best[v], lanes(v));
    if (kFindsWinners) store(winners + at + channel + v * kLanes, Vec(winner[v]), lanes(v));
  });
}

template <bool kFindsWinners>
void pool(const Call& call) {
  const Tensor &x = call.inputs[0], &y = call.results[0];
  const Geometry axes = read_geometry(call.options, x.shape, y.shape);
  const WindowAxis &depth = axes[0], &height = axes[1], &width = axes[2];
  const Index channels = x.shape[4], x_row = width.size * channels;
  const Index row_work = width.output_size * channels * depth.window * height.window * width.window;
  for_each_row(call.workers, y, row_work, [&](Index row, Index sample, Index od, Index oh) {
    const Range ds = taps_inside(depth, od), hs = taps_inside(height, oh);
    const Index plane = sample * depth.size + depth.input(od, ds.first);
    const Index source = (plane * height.size + height.input(oh, hs.first)) * x_row;
    for (Index ow = 0; ow < width.output_size; ++ow) {
      const Range ws = taps_inside(width, ow);
      const Window window{Elements(x),
                          source + width.input(ow, ws.first) * channels,
                          (ds.first * height.window + hs.first) * width.window + ws.first,
                          height.stride * x_row,
                          {ds.size(), hs.size(), ws.size()},
                          {depth.dilation * height.size * x_row, height.dilation * x_row,
                           width.dilation * channels},
                          {height.window * width.window, width.window, 1}};
      const Index at = (row * width.output_size + ow) * channels;
      for (Index channel = 0; channel < channels; channel += kVectorsAtOnce * kLanes) {
        const Index count = std::min(channels - channel, kVectorsAtOnce * kLanes);
        as_constant<1, kVectorsAtOnce>(ceil_div(count, kLanes), [&](auto vectors) {
          float* winners = call.results.back().as();
          // The second form is the same, without a test for each load.
          count % kLanes ? pool_window<vectors, kFindsWinners>(window, channel, count % kLanes,
                                                               Elements(y), winners, at)
                         : pool_window<vectors, kFindsWinners>(window, channel, kLanes, Elements(y),
                                                               winners, at);
        });
      }
    }
  });
}

// x -> y, [winners]
void max_pool(const Call& call) { call.results.size() > 1 ? pool<true>(call) : pool<false>(call); }

LAYERKIT_KERNEL(max_pool, geometry_options());

}  // namespace
}  // namespace layerkit
