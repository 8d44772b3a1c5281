// The one XLA handler. It finds a kernel by name, and runs it over the axes that vmap added.
#include <exception>
#include <string>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "huge_pages.h"
#include "kernel.h"
#include "xla/ffi/api/ffi.h"

namespace layerkit {
namespace {

namespace ffi = xla::ffi;

Type type_of(const ffi::AnyBuffer& buffer) {
  const ffi::DataType type = buffer.element_type();
  if (type == ffi::F32) return Type::kFloat32;
  return type == ffi::BF16 ? Type::kBFloat16 : type == ffi::F16 ? Type::kFloat16 : Type::kOther;
}

// A buffer whose leading axes come from vmap. One of length 1 is shared along that axis.
struct MappedBuffer {
  MappedBuffer(const ffi::AnyBuffer& buffer, Index mapped_rank)
      : mapped(buffer.dimensions().begin(), buffer.dimensions().begin() + mapped_rank),
        first{buffer.untyped_data(),
              {buffer.dimensions().begin() + mapped_rank, buffer.dimensions().end()},
              type_of(buffer)},
        slice_bytes(first.size() * ffi::ByteWidth(buffer.element_type())) {}

  Index slices() const { return Tensor{nullptr, mapped}.size(); }

  Tensor slice(const std::vector<Index>& extents, Index index) const {
    Index offset = 0, stride = slice_bytes;
    for (size_t axis = mapped.size(); axis-- > 0; index /= extents[axis]) {
      if (mapped[axis] != 1) offset += index % extents[axis] * stride;
      stride *= mapped[axis];
    }
    return {first.as<char>() + offset, first.shape, first.type};
  }

  std::vector<Index> mapped;
  Tensor first;
  Index slice_bytes;
};

using Buffers = std::vector<MappedBuffer>;

void run_mapped(const Kernel& kernel, Call call, const Buffers& inputs, const Buffers& results,
                size_t sample_inputs) {
  const auto is_empty = [](const MappedBuffer& each) { return each.slice_bytes == 0; };
  const Index slices = results[0].slices();
  if (slices == 0 || std::all_of(results.begin(), results.end(), is_empty)) return;

  bool is_one_batch = sample_inputs > 0;
  for (size_t input = 0; input < inputs.size(); ++input) {
    is_one_batch &= inputs[input].slices() == (input < sample_inputs ? slices : 1);
  }
  for (Index index = 0; index < (is_one_batch ? 1 : slices); ++index) {
    call.inputs.clear();
    call.results.clear();
    for (const auto& each : inputs) call.inputs.push_back(each.slice(results[0].mapped, index));
    for (const auto& each : results) call.results.push_back(each.slice(results[0].mapped, index));
    if (is_one_batch) {
      for (size_t input = 0; input < sample_inputs; ++input) call.inputs[input].shape[0] *= slices;
      for (Tensor& result : call.results) result.shape[0] *= slices;
    }
    kernel(call);
  }
}

// Every attribute is a string or a list of integers. Three are for the handler, and the others for
// the kernel.
std::pair<Options, Options> read_options(const ffi::Dictionary& attributes) {
  using Integers = ffi::Span<const int64_t>;
  Options of_handler, of_kernel;
  for (const std::string_view name : attributes) {
    const bool is_own = name == "kernel" || name == "first_result_rank" || name == "sample_inputs";
    Options& options = is_own ? of_handler : of_kernel;
    if (attributes.contains<std::string_view>(name)) {
      options.add(name, attributes.get<std::string_view>(name).value());
    } else if (auto integers = attributes.get<Integers>(name); integers.has_value()) {
      options.add(name, std::vector<Index>(integers->begin(), integers->end()));
    }
  }
  return {std::move(of_handler), std::move(of_kernel)};
}

ffi::Error handle(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                  ffi::Dictionary attributes) {
  const std::string_view name = attributes.get<std::string_view>("kernel").value();
  const auto kernel = kernels().find(name);
  if (kernel == kernels().end()) {
    return ffi::Error::Internal("layerkit's native library is out of date: it has no kernel " +
                                std::string(name) + ". Reinstall layerkit.");
  }
  const auto failure = [&](ffi::ErrorCode code, const std::exception& error) {
    return ffi::Error(code, "layerkit's " + std::string(name) + " failed: " + error.what());
  };
  try {
    const auto [own, options] = read_options(attributes);
    const auto result = [&](size_t index) { return *rets.get<ffi::AnyBuffer>(index).value(); };
    const Index mapped_rank = result(0).dimensions().size() - own.integer("first_result_rank");
    Buffers inputs, results;
    for (size_t index = 0; index < args.size(); ++index) {
      inputs.emplace_back(args.get<ffi::AnyBuffer>(index).value(), mapped_rank);
    }
    for (size_t index = 0; index < rets.size(); ++index) {
      results.emplace_back(result(index), mapped_rank);
      ask_for_huge_pages(result(index).untyped_data(), result(index).size_bytes());
    }
    const Workers workers(pool.num_threads(), [&](Index, std::function<void()> task) {
      pool.Schedule(std::move(task));
    });
    const FlushSubnormals flush;
    run_mapped(kernel->second, {{}, {}, options, workers}, inputs, results,
               own.integer("sample_inputs"));
  } catch (const std::invalid_argument& error) {
    return failure(ffi::ErrorCode::kInvalidArgument, error);
  } catch (const std::exception& error) {
    return failure(ffi::ErrorCode::kResourceExhausted, error);
  }
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER(
    kHandler, handle,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());

}  // namespace
}  // namespace layerkit

#pragma GCC visibility push(default)

extern "C" XLA_FFI_Error* layerkit_handler(XLA_FFI_CallFrame* frame) {
  return layerkit::kHandler(frame);
}

// Takes the name of a compiler's flag, without its -m. A feature that is not listed here is absent.
extern "C" int layerkit_cpu_supports([[maybe_unused]] const char* feature) {
#if defined(__x86_64__)
  const std::string_view name = feature;
  if (name == "avx2") return __builtin_cpu_supports("avx2") != 0;
  if (name == "fma") return __builtin_cpu_supports("fma") != 0;
  if (name == "avx512f") return __builtin_cpu_supports("avx512f") != 0;
  if (name == "avx512vl") return __builtin_cpu_supports("avx512vl") != 0;
  if (name == "avx512dq") return __builtin_cpu_supports("avx512dq") != 0;
  if (name == "avx512bw") return __builtin_cpu_supports("avx512bw") != 0;
  // Older compilers have no builtin for this one.
  unsigned eax, ebx, ecx, edx;
  if (name == "f16c") return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C) != 0;
#endif
  return false;
}

#pragma GCC visibility pop
