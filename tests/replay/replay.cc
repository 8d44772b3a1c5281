// Runs the calls that record.py saved, without XLA, and compares the results.
//
// Every array is an allocation of its exact size, so that a sanitizer sees any step outside it.
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <string>

#include "kernel.h"

namespace layerkit {
namespace {

// Relative to a result's largest entry. Another vector width may choose another algorithm.
constexpr double kTolerance = 1e-4;

float from_float16(uint32_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float size = std::ldexp(fraction + (exponent > 0 ? 1024.0f : 0.0f), std::max(exponent, 1) - 25);
  if (exponent == 31) size = fraction ? NAN : INFINITY;
  return bits >> 15 ? -size : size;
}

struct Array {
  char kind;
  std::vector<Index> shape;
  std::vector<char> bytes;

  Tensor tensor() {
    return {bytes.data(), shape,
            kind == 'f'   ? Type::kFloat32
            : kind == 'b' ? Type::kBFloat16
            : kind == 'h' ? Type::kFloat16
                          : Type::kOther};
  }
  // Not by elements.h, whose inline functions the linker would share between vector widths.
  std::vector<float> floats() {
    std::vector<float> values(tensor().size());
    for (size_t at = 0; at < values.size(); ++at) {
      uint32_t bits = 0;
      std::memcpy(&bits, &bytes[at * (kind == 'f' ? 4 : 2)], kind == 'f' ? 4 : 2);
      if (kind == 'b') bits <<= 16;
      std::memcpy(&values[at], &bits, sizeof bits);
      if (kind == 'h') values[at] = from_float16(bits);
    }
    return values;
  }
};

std::vector<Index> read_numbers(std::istream& in) {
  size_t count;
  in >> count;
  std::vector<Index> numbers(count);
  for (Index& number : numbers) in >> number;
  return numbers;
}

Options read_options(std::istream& in) {
  size_t count;
  in >> count;
  Options options;
  for (std::string name, text; count > 0; --count) {
    if ((in >> name >> std::ws).peek() == '"') {
      in >> std::quoted(text);
      options.add(name, text);
    } else {
      options.add(name, read_numbers(in));
    }
  }
  return options;
}

std::vector<Array> read_types(std::istream& in) {
  size_t count, entry_bytes;
  in >> count;
  std::vector<Array> arrays(count);
  for (Array& array : arrays) {
    in >> array.kind >> entry_bytes;
    array.shape = read_numbers(in);
    array.bytes.resize(array.tensor().size() * entry_bytes);
  }
  return arrays;
}

bool agree(Array& actual, Array& expected) {
  if (expected.kind == 'x') return actual.bytes == expected.bytes;
  const std::vector<float> ours = actual.floats(), theirs = expected.floats();
  // A half type may round the other way.
  const double last_bit = expected.kind == 'b' ? 0x1p-7 : expected.kind == 'h' ? 0x1p-10 : 0;
  const Index size = expected.tensor().size();
  // Sums that cancel have no scale of their own. The tests' data is of order one.
  float largest = 0.1f;
  for (Index at = 0; at < size; ++at) {
    if (std::isfinite(theirs[at])) largest = std::max(largest, std::abs(theirs[at]));
  }
  for (Index at = 0; at < size; ++at) {
    if (std::isnan(ours[at]) && std::isnan(theirs[at])) continue;
    if (ours[at] != theirs[at] && !(std::abs(ours[at] - theirs[at]) <=
                                    kTolerance * largest + last_bit * std::abs(theirs[at])))
      return false;
  }
  return true;
}

bool replay(const std::filesystem::path& path, Index threads) {
  std::ifstream in(path, std::ios::binary);
  std::string kernel;
  in >> kernel;
  const Options options = read_options(in);
  std::vector<Array> inputs = read_types(in), expected = read_types(in), results = expected;
  in.ignore();
  for (Array& array : inputs) in.read(array.bytes.data(), array.bytes.size());
  for (Array& array : expected) in.read(array.bytes.data(), array.bytes.size());

  std::vector<std::thread> helpers;
  const Workers workers(threads,
                        [&](Index, std::function<void()> task) { helpers.emplace_back(task); });
  Call call{{}, {}, options, workers};
  for (Array& array : inputs) call.inputs.push_back(array.tensor());
  for (Array& array : results) {
    // An entry that the kernel leaves alone stays NaN.
    std::fill(array.bytes.begin(), array.bytes.end(), '\xff');
    call.results.push_back(array.tensor());
  }
  const FlushSubnormals flush;
  kernels().at(kernel)(call);
  for (std::thread& helper : helpers) helper.join();
  bool same = true;
  for (size_t index = 0; index < results.size(); ++index)
    same &= agree(results[index], expected[index]);
  return same;
}

// Whether each convolution of one small volume has a loop with work for so many threads.
bool feeds_threads(Index threads, const char* method) {
  constexpr Index kSize = 32, kChannels = 32;
  std::vector<float> x(kSize * kSize * kSize * kChannels), y(x),
      weights(27 * kChannels * kChannels);
  const Tensor input{x.data(), {1, kSize, kSize, kSize, kChannels}}, output{y.data(), input.shape};
  const Tensor kernel{weights.data(), {3, 3, 3, kChannels, kChannels}}, bias{x.data(), {kChannels}};
  Options options;
  options.add("window", std::vector<Index>(3, 3));
  for (const char* name : {"strides", "dilation", "low_padding"})
    options.add(name, std::vector<Index>(3, 1));
  options.add("groups", std::vector<Index>{1});
  for (const char* name : {"exact", "print_plan"}) options.add(name, std::vector<Index>{0});
  options.add("force_plan", method);
  // No helper ever starts, which also shows that the caller needs none.
  Index highest = 0;
  const Workers workers(
      threads, [&](Index worker, std::function<void()>) { highest = std::max(highest, worker); });
  const auto is_fed = [&](const char* name, const Call& call) {
    highest = 0;
    kernels().at(name)(call);
    return highest + 1 == threads;
  };
  const Options with_bias = options.with("has_bias", 1);
  const Call forward{{input, kernel, bias}, {output}, with_bias, workers};
  options.add("kernel_shape", kernel.shape);
  return is_fed("conv", forward) && is_fed("conv_transpose", forward) &&
         is_fed("conv_kernel_grad", {{input, output}, {kernel}, options, workers});
}

}  // namespace
}  // namespace layerkit

int main(int count, char** arguments) {
  if (count != 2) return std::cerr << "usage: replay FOLDER\n", 2;
  int passed = 0, failed = 0;
  for (const auto& entry : std::filesystem::directory_iterator(arguments[1])) {
    const bool same = layerkit::replay(entry.path(), 3);
    if (!same) std::cout << "differs: " << entry.path().string() << std::endl;
    ++(same ? passed : failed);
  }
  std::cout << arguments[0] << ": " << passed << " calls agree, " << failed << " differ\n";
  const bool feeds =
      layerkit::feeds_threads(64, "winograd") && layerkit::feeds_threads(64, "direct");
  std::cout << "One 32³ volume " << (feeds ? "feeds" : "does not feed") << " 64 threads\n";
  return failed > 0 || passed == 0 || !feeds;
}
