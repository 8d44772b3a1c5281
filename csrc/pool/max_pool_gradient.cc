// The gradient of max pooling: each window's share is added to the voxel that won it.
//
// A task owns a slab of planes and rows that fits the second-level cache. It zeroes the slab, and
// visits every window that reaches into it, in order. So overlapping windows need no locks, and are
// summed in a fixed order. Each channel has its own winner, which leaves nothing to vectorise.
#include "geometry.h"

namespace layerkit {
namespace {

constexpr Index kSlabFloats = 1 << 16;

// From a window's first tap.
struct Tap {
  Index offset;
  int32_t planes, rows;
};

// The windows that span any of `inputs`.
Range windows_over(const WindowAxis& axis, Range inputs) {
  const Index span = (axis.window - 1) * axis.dilation;
  return inside(span - axis.low - inputs.first, axis.stride, axis.output_size,
                inputs.size() + span);
}

// Slabs start where windows do, so that windows which do not overlap are visited once.
struct Cuts {
  Cuts(const WindowAxis& axis, Index wanted)
      : axis(axis),
        length(round_up(std::max<Index>(wanted, 1), axis.stride)),
        count(ceil_div(axis.low + axis.size, length)) {}

  Range operator[](Index index) const {
    const auto edge = [&](Index at) {
      return std::clamp<Index>(at * length - axis.low, 0, axis.size);
    };
    return {edge(index), edge(index + 1)};
  }

  WindowAxis axis;
  Index length, count;
};

// dy, winners -> dx
void add_at_winners(const Call& call) {
  const Tensor &dy = call.inputs[0], &dx = call.results[0];
  const Geometry axes = read_geometry(call.options, dx.shape, dy.shape);
  const WindowAxis depth = axes[0], height = axes[1], width = axes[2];
  const Index channels = dx.shape[4], row = width.size * channels, plane = height.size * row;

  std::vector<Tap> taps;
  for (Index d = 0; d < depth.window * depth.dilation; d += depth.dilation) {
    for (Index h = 0; h < height.window * height.dilation; h += height.dilation) {
      for (Index w = 0; w < width.window * width.dilation; w += width.dilation) {
        taps.push_back({d * plane + h * row + w * channels, int32_t(d), int32_t(h)});
      }
    }
  }
  const Tap last = taps.back();
  const Cuts deep(depth, last.planes < depth.stride
                             ? kSlabFloats / plane
                             : std::max<Index>(kSlabFloats / plane, 4 * last.planes));
  const Cuts high(height, kSlabFloats / row / std::min(deep.length, depth.size));

  call.workers.parallel_for(dx.shape[0] * deep.count * high.count, [&](Index task, Index) {
    const Index sample = task / high.count / deep.count;
    const Range planes = deep[task / high.count % deep.count], rows = high[task % high.count];
    float* const volume = dx.as() + sample * depth.size * plane;
    for (Index d = planes.first; d < planes.end; ++d) {
      std::fill_n(volume + d * plane + rows.first * row, rows.size() * row, 0.0f);
    }
    const Range ods = windows_over(depth, planes), ohs = windows_over(height, rows);
    for (Index od = ods.first; od < ods.end; ++od) {
      for (Index oh = ohs.first; oh < ohs.end; ++oh) {
        const Index d = depth.input(od, 0), h = height.input(oh, 0);
        const auto owns = [&](const Tap& tap) {
          const bool in_planes = uint64_t(d + tap.planes - planes.first) < uint64_t(planes.size());
          const bool in_rows = uint64_t(h + tap.rows - rows.first) < uint64_t(rows.size());
          return in_planes & in_rows;
        };
        const bool owns_all = owns(taps[0]) && owns(last);
        Index at = ((sample * depth.output_size + od) * height.output_size + oh) *
                   width.output_size * channels;
        for (Index ow = 0; ow < width.output_size; ++ow, at += channels) {
          const float* shares = dy.as() + at;
          const int32_t* winners = call.inputs[1].as<int32_t>() + at;
          const Index origin = d * plane + h * row + width.input(ow, 0) * channels;
          if (owns_all) {
#pragma GCC unroll 4
            for (Index c = 0; c < channels; ++c)
              volume[origin + taps[winners[c]].offset + c] += shares[c];
            continue;
          }
          // A branch here would be unpredictable.
          float elsewhere[8] = {};
          for (Index c = 0; c < channels; ++c) {
            const Tap& tap = taps[winners[c]];
            float* const targets[] = {&elsewhere[c % 8], volume + origin + tap.offset + c};
            *targets[owns(tap)] += shares[c];
          }
        }
      }
    }
  });
}

LAYERKIT_KERNEL(add_at_winners, geometry_options());

}  // namespace
}  // namespace layerkit
