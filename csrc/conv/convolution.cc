// The three convolutions: each states its correlation, and runs the cheapest algorithm on it.
#include <numeric>

#include "conv/algorithms.h"

namespace layerkit::conv {
namespace {

constexpr size_t kGroupsOption = kGeometryOptions, kDirectOnlyOption = kGeometryOptions + 1;

Extents pitches(const Tensor& tensor) {
  Extents result;
  Index pitch = 1;
  for (size_t axis = kAxes; axis-- > 0;) result[axis] = pitch *= tensor.shape[axis + 1];
  return result;
}

Line sample_line(const Tensor& input, const Tensor& output) {
  const Index samples = input.shape[0];
  return {samples, 1, samples, 0, 1, 1, pitches(input)[0], pitches(output)[0], 0};
}

Channels forward_channels(const Call& call, const Tensor& kernel) {
  const Index groups = call.options[kGroupsOption], outputs = kernel.shape[4] / groups;
  return {groups, kernel.shape[3], outputs, outputs, kernel.shape[4], 1};
}

Phase forward_phase(const Call& call, const Tensor& x, const Tensor& kernel, const Tensor& y) {
  const Geometry geometry = read_geometry(call, x, y);
  Phase phase{{sample_line(x, y)}, 0, 0};
  for (size_t axis = 1; axis < kAxes; ++axis) {
    const WindowAxis& along = geometry[axis - 1];
    phase.lines[axis] = {along.output_size, along.window,     along.size,
                         -along.low,        along.stride,     along.dilation,
                         pitches(x)[axis],  pitches(y)[axis], pitches(kernel)[axis - 1]};
  }
  return phase;
}

// x[first + j * stride] gets tap t where the stride divides first + low - t * dilation. Those taps
// are evenly spaced, and from the last to the first they read ascending entries of y.
std::vector<Phase> transposed_phases(const Call& call, const Tensor& x, const Tensor& kernel,
                                     const Tensor& y) {
  const Geometry geometry = read_geometry(call, x, y);
  std::vector<Phase> phases{{{sample_line(y, x)}, 0, 0}};
  for (size_t axis = 1; axis < kAxes; ++axis) {
    const WindowAxis& along = geometry[axis - 1];
    const Index common = std::gcd(along.stride, along.dilation), spacing = along.stride / common;
    const Index x_pitch = pitches(x)[axis], tap_pitch = pitches(kernel)[axis - 1];
    std::vector<Phase> refined;
    for (const Phase& coarse : phases) {
      for (Index first = 0; first < std::min(along.stride, along.size); ++first) {
        const auto distance = [&](Index tap) { return first + along.low - tap * along.dilation; };
        Index last = along.window - 1;
        while (last >= 0 && distance(last) % along.stride != 0) --last;
        Phase& phase = refined.emplace_back(coarse);
        phase.lines[axis] = {ceil_div(along.size - first, along.stride),
                             last < 0 ? 0 : last / spacing + 1,
                             along.output_size,
                             distance(last) / along.stride,
                             1,
                             along.dilation / common,
                             pitches(y)[axis],
                             along.stride * x_pitch,
                             -spacing * tap_pitch};
        phase.output_offset += first * x_pitch;
        phase.weight_offset += std::max<Index>(last, 0) * tap_pitch;
      }
    }
    phases = std::move(refined);
  }
  return phases;
}

std::optional<Tiling> winograd_tiling(const Call& call, const Channels& channels,
                                      const Phase& phase, bool is_gradient) {
  if (call.options[kDirectOnlyOption]) return std::nullopt;
  return cheapest_tiling(channels, phase, is_gradient);
}

void correlate(const Call& call, const Channels& channels, const std::vector<Phase>& phases) {
  const Operands operands{call.inputs[0].as(), call.inputs[1].as(), call.inputs[2].as(),
                          call.results[0].as(), channels};
  std::vector<Phase> direct;
  for (const Phase& phase : phases) {
    if (const auto tiling = winograd_tiling(call, channels, phase, false)) {
      winograd_correlate(call.workers, operands, *tiling);
    } else {
      direct.push_back(phase);
    }
  }
  if (!direct.empty()) direct_correlate(call.workers, operands, direct);
}

// x, kernel, bias -> y
void conv(const Call& call) {
  const Tensor &x = call.inputs[0], &kernel = call.inputs[1], &y = call.results[0];
  correlate(call, forward_channels(call, kernel), {forward_phase(call, x, kernel, y)});
}

// y, kernel, bias -> x
void conv_transpose(const Call& call) {
  const Tensor &y = call.inputs[0], &kernel = call.inputs[1], &x = call.results[0];
  Channels channels = forward_channels(call, kernel);
  std::swap(channels.inputs, channels.outputs);
  std::swap(channels.input_pitch, channels.output_pitch);
  correlate(call, channels, transposed_phases(call, x, kernel, y));
}

// x, dy -> dkernel
void conv_kernel_grad(const Call& call) {
  const Tensor &x = call.inputs[0], &dy = call.inputs[1], &kernel = call.results[0];
  if (x.shape[0] == 0) {
    std::fill_n(kernel.as(), kernel.size(), 0.0f);
    return;
  }
  const Operands operands{x.as(), kernel.as(), nullptr, dy.as(), forward_channels(call, kernel)};
  const Phase phase = forward_phase(call, x, kernel, dy);
  if (const auto tiling = winograd_tiling(call, operands.channels, phase, true)) {
    winograd_kernel_grad(call.workers, operands, *tiling);
  } else {
    direct_kernel_grad(call.workers, operands, phase);
  }
}

LAYERKIT_KERNEL(conv);
LAYERKIT_KERNEL(conv_transpose);
LAYERKIT_KERNEL(conv_kernel_grad);

}  // namespace
}  // namespace layerkit::conv
