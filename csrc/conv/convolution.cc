// The three convolutions. Each states its correlation, makes a plan, and runs it. Where Winograd's
// method gives up on a sum that is not finite, a second plan starts again with the direct one.
#include <cstdio>

#include "conv/direct/depthwise.h"
#include "conv/expansion.h"
#include "conv/plan.h"
#include "conv/plan_text.h"

namespace layerkit::conv {
namespace {

Constraints constraints(const Options& options, Index threads) {
  const Index kept = options.has("kept_for_samples") ? options.integer("kept_for_samples") : 0;
  return {threads, options.flag("exact"), options.text("force_plan"), kept};
}

// For the work that Winograd's method gave up on.
Constraints direct_only(const Workers& workers) { return {workers.count(), true, ""}; }

template <typename AnyPlan>
void print_if_asked(const Call& call, const char* name, const Shapes& shapes, const AnyPlan& plan) {
  if (!call.options.flag("print_plan")) return;
  std::string title = name;
  for (const auto* shape : {&shapes.x, &shapes.kernel, &shapes.y}) {
    char separator = ' ';
    for (const Index size : *shape)
      (title += std::exchange(separator, 'x')) += std::to_string(size);
  }
  std::fprintf(stderr, "%s:\n%s", title.c_str(), describe(plan).c_str());
}

// Hands out a call's inputs in order. An option says whether each optional one is there.
class Inputs {
 public:
  explicit Inputs(const Call& call) : call_(call) {}

  const Tensor& peek() const { return call_.inputs.at(taken_); }
  const Tensor& next() { return call_.inputs.at(taken_++); }
  const Tensor* next_if(const std::string& option) {
    return call_.options.has(option) && call_.options.flag(option) ? &next() : nullptr;
  }
  // A volume, then its affine map if it has one.
  VoxelReader next_volume(const std::string& name) {
    const Tensor& volume = next();
    const Tensor* affine = next_if(name + "_has_affine");
    return VoxelReader(volume, affine ? affine->as() : nullptr,
                       Activation(call_.options, name + "_activation"));
  }
  static OptionNames volume_options(const std::string& name) {
    return OptionNames{name + "_has_affine"} + Activation::options(name + "_activation");
  }

 private:
  const Call& call_;
  size_t taken_ = 0;
};

// Runs one part of a plan. `kept` is null, or holds its shared weights.
template <typename Part>
auto run_part(const Part& part, const Arrays& arrays, const float* kept, const Workers& workers) {
  if (kept || part.packing == WeightPacking::kLocal) return run(part, arrays, kept, workers);
  const Scratch<> shared(part.shared_weights_size());
  pack_shared_weights(part, arrays.weights, shared.part(), workers);
  return run(part, arrays, shared.part(), workers);
}

// input, [affine], [residual], [an expansion's kernel and bias], kernel, [bias], [scale], [packed
// weights] -> output
void correlate(const Call& call, bool is_transposed) {
  Inputs inputs(call);
  VoxelReader input = inputs.next_volume("input");
  const Tensor* residual = inputs.next_if("has_residual");
  std::vector<Index> input_shape = call.inputs[0].shape;
  std::optional<Expansion> expansion;
  if (const Tensor* widening = inputs.next_if("has_expansion")) {
    expansion.emplace(input, *widening, inputs.next());
    input = VoxelReader(*expansion, Activation(call.options, "expansion_activation"));
    input_shape.back() = widening->shape.back();
  }
  const Tensor &kernel = inputs.next(), &output = call.results[0];
  const Tensor* bias = inputs.next_if("has_bias");
  const Arrays arrays{input, WeightReader(kernel),
                      VoxelWriter(output, bias, inputs.next_if("has_scale"), residual,
                                  Activation(call.options, "output_activation"))};
  Shapes shapes{input_shape, kernel.shape, output.shape};
  if (is_transposed) std::swap(shapes.x, shapes.y);
  const Correlation correlation =
      (is_transposed ? transposed_convolution : convolution)(shapes, call.options);
  const Constraints wanted = constraints(call.options, call.workers.count());
  if ((wanted.forced.empty() || expansion) &&
      direct::run_depthwise(correlation.channels, correlation.phases, arrays, call.workers)) {
    return;
  }
  const Plan plan = make_plan(correlation, wanted);
  print_if_asked(call, is_transposed ? "conv_transpose" : "conv", shapes, plan);
  const float* kept = call.options.has("kept_for_samples") ? inputs.next().as() : nullptr;
  if (kept && plan.for_each_part([](const auto&, Index) {}) != call.inputs.back().size()) {
    throw std::invalid_argument("the weights were packed for another plan");
  }
  plan.for_each_part([&](const auto& part, Index offset) {
    const float* own = kept ? kept + offset : nullptr;
    if constexpr (std::is_same_v<decltype(part), const direct::Plan&>) {
      run_part(part, arrays, own, call.workers);
    } else {
      for (const Range samples : run_part(part, arrays, own, call.workers)) {
        const Correlation rest{correlation.channels, {of_samples(part.tiling.phase, samples)}};
        run_part(*make_plan(rest, direct_only(call.workers)).direct, arrays, nullptr, call.workers);
      }
    }
  });
}

void conv(const Call& call) { correlate(call, false); }
void conv_transpose(const Call& call) { correlate(call, true); }

// Zeros the gradient at each tap that the phase leaves out, or without a phase, at all.
void zero_other_taps(const Tensor& kernel, const Phase* phase, const Workers& workers) {
  const Index size = kernel.shape[3] * kernel.shape[4], taps = kernel.size() / size;
  if (phase && phase->taps() == taps) return;
  workers.parallel_for(taps, [&](Index tap, Index) {
    bool is_kept = phase != nullptr;
    for (size_t axis = 1; is_kept && axis < kAxes; ++axis) {
      const Axis& along = phase->axes[axis];
      const auto index = [&](Index at) { return at / along.tap_pitch % kernel.shape[axis - 1]; };
      const Index place = index(tap * size) - index(phase->weight_offset);
      is_kept = 0 <= place && place < along.taps;
    }
    for (Index at = 0; !is_kept && at < size; at += kLanes) {
      Elements(kernel).stream(tap * size + at, Vec{}, size - at);
    }
    finish_streaming();
  });
}

// x, [affine], dy, [affine] -> dkernel, as one row
void conv_kernel_grad(const Call& call) {
  const Tensor &x = call.inputs[0], &row = call.results[0];
  const Tensor kernel{row.data, call.options.integers("kernel_shape"), row.type};
  if (x.shape[0] == 0) return zero_other_taps(kernel, nullptr, call.workers);
  Inputs inputs(call);
  const VoxelReader input = inputs.next_volume("x");
  const Shapes shapes{x.shape, kernel.shape, inputs.peek().shape};
  const GradientArrays arrays{input, inputs.next_volume("dy"), kernel};
  const Correlation correlation = convolution(shapes, call.options);
  GradientPlan plan =
      make_gradient_plan(correlation, constraints(call.options, call.workers.count()));
  print_if_asked(call, "conv_kernel_grad", shapes, plan);
  const auto* tiled = std::get_if<winograd::GradientPlan>(&plan);
  if (tiled && !run(*tiled, arrays, call.workers)) {
    plan = make_gradient_plan(correlation, direct_only(call.workers));
  }
  if (const auto* boxed = std::get_if<direct::GradientPlan>(&plan))
    run(*boxed, arrays, call.workers);
  zero_other_taps(kernel, &correlation.phases[0], call.workers);
}

// A convolution that the options alone describe: the kernel named `of`, and its three shapes.
Correlation described(const Options& options) {
  const std::string_view of = options.choice("of", {"conv", "conv_transpose", "conv_kernel_grad"});
  const Shapes shapes{options.integers("x_shape"), options.integers("kernel_shape"),
                      options.integers("y_shape")};
  return (of == "conv_transpose" ? transposed_convolution : convolution)(shapes, options);
}

// -> how many cache lines `conv_pack` gives
void conv_packed_size(const Call& call) {
  const Plan plan = make_plan(described(call.options), constraints(call.options, 1));
  *call.results[0].as<int32_t>() = plan.for_each_part([](const auto&, Index) {}) / kLineFloats;
}

// kernel -> its packed weights, for calls with the same `kept_for_samples`
void conv_pack(const Call& call) {
  const Plan plan = make_plan(described(call.options), constraints(call.options, 1));
  float* const packed = call.results[0].as();
  // The gaps too get a value, so that equal weights give equal bytes.
  std::fill_n(packed, call.results[0].size(), 0.f);
  plan.for_each_part([&](const auto& part, Index offset) {
    pack_shared_weights(part, WeightReader(call.inputs[0]), packed + offset, call.workers);
  });
}

// -> the text of the plan that would run on `threads`, padded with zeros
void conv_plan(const Call& call) {
  const Correlation correlation = described(call.options);
  const Constraints wanted = constraints(call.options, call.options.integer("threads"));
  std::string text = call.options.text("of") == "conv_kernel_grad"
                         ? describe(make_gradient_plan(correlation, wanted))
                         : describe(make_plan(correlation, wanted));
  const size_t room = call.results[0].size();
  if (text.size() > room) throw std::invalid_argument("the plan's text is too long");
  text.resize(room);
  text.copy(call.results[0].as<char>(), room);
}

const OptionNames kPlanOptions =
    geometry_options() + OptionNames{"groups", "exact", "force_plan", "print_plan"};
const OptionNames kCorrelateOptions =
    kPlanOptions + Inputs::volume_options("input") + Activation::options("output_activation") +
    Activation::options("expansion_activation") +
    OptionNames{"has_residual", "has_expansion", "has_bias", "has_scale", "kept_for_samples"};
const OptionNames kDescribedOptions =
    kPlanOptions + OptionNames{"of", "x_shape", "kernel_shape", "y_shape", "kept_for_samples"};

LAYERKIT_KERNEL(conv, kCorrelateOptions);
LAYERKIT_KERNEL(conv_transpose, kCorrelateOptions);
LAYERKIT_KERNEL(conv_kernel_grad, kPlanOptions + Inputs::volume_options("x") +
                                      Inputs::volume_options("dy") + OptionNames{"kernel_shape"});
LAYERKIT_KERNEL(conv_packed_size, kDescribedOptions);
LAYERKIT_KERNEL(conv_pack, kDescribedOptions);
LAYERKIT_KERNEL(conv_plan, kDescribedOptions + OptionNames{"threads"});

}  // namespace
}  // namespace layerkit::conv
