// The three convolutions. Each states its correlation, makes a plan, and runs it.
#include <cstdio>

#include "conv/plan.h"
#include "conv/plan_text.h"

namespace layerkit::conv {
namespace {

Constraints constraints(const Options& options, Index threads) {
  return {threads, options.flag("exact"), options.text("force_plan")};
}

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

void correlate(const Call& call, const char* name, const Shapes& shapes,
               const Correlation& correlation) {
  const Plan plan = make_plan(correlation, constraints(call.options, call.workers.count()));
  print_if_asked(call, name, shapes, plan);
  std::vector<float> bias(call.inputs[2].size() + kLanes);
  std::copy_n(call.inputs[2].as(), call.inputs[2].size(), bias.data());
  const Arrays arrays{VoxelReader(call.inputs[0]), WeightReader(call.inputs[1]),
                      VoxelWriter(call.results[0], bias.data())};
  for (const winograd::Plan& part : plan.winograd) run(part, arrays, call.workers);
  if (plan.direct) run(*plan.direct, arrays, call.workers);
}

// x, kernel, bias -> y
void conv(const Call& call) {
  const Shapes shapes{call.inputs[0].shape, call.inputs[1].shape, call.results[0].shape};
  correlate(call, "conv", shapes, convolution(shapes, call.options));
}

// y, kernel, bias -> x
void conv_transpose(const Call& call) {
  const Shapes shapes{call.results[0].shape, call.inputs[1].shape, call.inputs[0].shape};
  correlate(call, "conv_transpose", shapes, transposed_convolution(shapes, call.options));
}

// x, dy -> dkernel
void conv_kernel_grad(const Call& call) {
  const Tensor &x = call.inputs[0], &dy = call.inputs[1], &kernel = call.results[0];
  if (x.shape[0] == 0) {
    std::fill_n(kernel.as(), kernel.size(), 0.0f);
    return;
  }
  const Shapes shapes{x.shape, kernel.shape, dy.shape};
  const GradientPlan plan = make_gradient_plan(convolution(shapes, call.options),
                                               constraints(call.options, call.workers.count()));
  print_if_asked(call, "conv_kernel_grad", shapes, plan);
  const GradientArrays arrays{VoxelReader(x), VoxelReader(dy), WeightWriter(kernel.as())};
  std::visit([&](const auto& method) { run(method, arrays, call.workers); }, plan);
}

// -> the text of the plan that the kernel named `of` would run on `threads`, padded with zeros
void conv_plan(const Call& call) {
  const Options& options = call.options;
  const Shapes shapes{options.integers("x_shape"), options.integers("kernel_shape"),
                      options.integers("y_shape")};
  const Constraints wanted = constraints(options, options.integer("threads"));
  const std::string& of = options.text("of");
  const Correlation correlation = of == "conv_transpose" ? transposed_convolution(shapes, options)
                                                         : convolution(shapes, options);
  std::string text = of == "conv_kernel_grad" ? describe(make_gradient_plan(correlation, wanted))
                                              : describe(make_plan(correlation, wanted));
  const size_t room = call.results[0].size();
  if (text.size() > room) throw std::invalid_argument("the plan's text is too long");
  text.resize(room);
  text.copy(call.results[0].as<char>(), room);
}

LAYERKIT_KERNEL(conv);
LAYERKIT_KERNEL(conv_transpose);
LAYERKIT_KERNEL(conv_kernel_grad);
LAYERKIT_KERNEL(conv_plan);

}  // namespace
}  // namespace layerkit::conv
