#include "conv/correlation.h"

#include <numeric>

namespace layerkit::conv {
namespace {

// Of the first four axes of five.
Extents pitches(const std::vector<Index>& shape) {
  Extents result;
  Index pitch = 1;
  for (size_t axis = kAxes; axis-- > 0;) result[axis] = pitch *= shape[axis + 1];
  return result;
}

Axis sample_axis(const std::vector<Index>& input, const std::vector<Index>& output) {
  const Index samples = input[0];
  return {samples, 1, samples, 0, 1, 1, pitches(input)[0], pitches(output)[0], 0};
}

Channels forward_channels(const Shapes& shapes, const Options& options) {
  const Index groups = options.integer("groups"), outputs = shapes.kernel[4] / groups;
  return {groups, shapes.kernel[3], outputs, outputs, shapes.kernel[4], 1};
}

// Narrows a phase of the transpose, along one axis, to the outputs x[first + j * stride]. Those get
// tap t where the stride divides first + low - t * dilation. Such taps are evenly spaced, and from
// the last to the first they read ascending entries of y.
Phase narrowed(Phase phase, const Shapes& shapes, size_t axis, const WindowAxis& along,
               Index first) {
  const Index common = std::gcd(along.stride, along.dilation), spacing = along.stride / common;
  const Index x_pitch = pitches(shapes.x)[axis], tap_pitch = pitches(shapes.kernel)[axis - 1];
  const auto distance = [&](Index tap) { return first + along.low - tap * along.dilation; };
  Index last = along.window - 1;
  while (last >= 0 && distance(last) % along.stride != 0) --last;
  phase.axes[axis] = {ceil_div(along.size - first, along.stride),
                      last < 0 ? 0 : last / spacing + 1,
                      along.output_size,
                      distance(last) / along.stride,
                      1,
                      along.dilation / common,
                      pitches(shapes.y)[axis],
                      along.stride * x_pitch,
                      -spacing * tap_pitch};
  phase.output_offset += first * x_pitch;
  phase.weight_offset += std::max<Index>(last, 0) * tap_pitch;
  return phase;
}

// Leaves out the taps that read nothing but padding, as two of three do on a single plane.
Phase trimmed(Phase phase) {
  for (Axis& axis : phase.axes) {
    const Index reach = (axis.outputs - 1) * axis.stride;
    const Range taps =
        inside(axis.origin + reach, axis.dilation, axis.taps, axis.input_size + reach);
    if (taps.size() == 0) continue;
    phase.weight_offset += taps.first * axis.tap_pitch;
    axis.origin += taps.first * axis.dilation;
    axis.taps = taps.size();
  }
  return phase;
}

}  // namespace

Phase of_samples(Phase phase, Range samples) {
  Axis& axis = phase.axes[0];
  axis.outputs = samples.size();
  axis.origin += samples.first;
  phase.output_offset += samples.first * axis.output_pitch;
  return phase;
}

Correlation convolution(const Shapes& shapes, const Options& options) {
  const Geometry geometry = read_geometry(options, shapes.x, shapes.y);
  const Extents x = pitches(shapes.x), y = pitches(shapes.y), kernel = pitches(shapes.kernel);
  Phase phase{{sample_axis(shapes.x, shapes.y)}, 0, 0};
  for (size_t axis = 1; axis < kAxes; ++axis) {
    const WindowAxis& along = geometry[axis - 1];
    phase.axes[axis] = {along.output_size, along.window, along.size, -along.low,      along.stride,
                        along.dilation,    x[axis],      y[axis],    kernel[axis - 1]};
  }
  return {forward_channels(shapes, options), {trimmed(phase)}};
}

Correlation transposed_convolution(const Shapes& shapes, const Options& options) {
  const Geometry geometry = read_geometry(options, shapes.x, shapes.y);
  std::vector<Phase> phases{{{sample_axis(shapes.y, shapes.x)}, 0, 0}};
  for (size_t axis = 1; axis < kAxes; ++axis) {
    WindowAxis along = geometry[axis - 1];
    // A single window may have any stride. With this one, each phase gets just its own tap.
    if (along.output_size == 1)
      along.stride = along.size + along.low + along.window * along.dilation;
    std::vector<Phase> finer;
    for (const Phase& phase : phases) {
      for (Index first = 0; first < std::min(along.stride, along.size); ++first) {
        finer.push_back(narrowed(phase, shapes, axis, along, first));
      }
    }
    phases = std::move(finer);
  }
  for (Phase& phase : phases) phase = trimmed(phase);
  Channels channels = forward_channels(shapes, options);
  std::swap(channels.inputs, channels.outputs);
  std::swap(channels.input_pitch, channels.output_pitch);
  return {channels, std::move(phases)};
}

}  // namespace layerkit::conv
