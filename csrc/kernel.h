// What a kernel sees of a call. It knows nothing of XLA; handlers.cc translates.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

#include "options.h"
#include "parallel.h"

namespace layerkit {

// Sizes and offsets have 64 bits: an array may exceed 4 GiB.
using Index = int64_t;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

constexpr Index kCacheLineBytes = 64, kLineFloats = kCacheLineBytes / sizeof(float);

enum class Type { kFloat32, kBFloat16, kFloat16, kOther };

// A dense array in row-major order. The Python side vouches for its type and shape.
struct Tensor {
  void* data;
  std::vector<Index> shape;
  Type type = Type::kFloat32;

  template <typename T = float>
  T* as() const {
    return static_cast<T*>(data);
  }
  Index size() const {
    Index product = 1;
    for (Index length : shape) product *= length;
    return product;
  }
};

// No result shares memory with an input, so a kernel may start again after it has written some.
struct Call {
  std::vector<Tensor> inputs;
  std::vector<Tensor> results;
  const Options& options;
  const Workers& workers;
};

struct Kernel {
  void operator()(const Call& call) const {
    call.options.check_names(option_names);
    function(call);
  }

  void (*function)(const Call&);
  OptionNames option_names;
};

inline std::map<std::string_view, Kernel>& kernels() {
  static std::map<std::string_view, Kernel> by_name;
  return by_name;
}

// Offers the function `name` to Python's `Library.call`, with the `OptionNames` that it takes. It
// is not called if every result is empty.
#define LAYERKIT_KERNEL(name, ...)                   \
  [[maybe_unused]] const bool name##_is_registered = \
      kernels().emplace(#name, Kernel{name, __VA_ARGS__}).second

}  // namespace layerkit
