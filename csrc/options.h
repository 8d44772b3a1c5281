// The named settings of a call, from the `options` of Python's `Library.call`.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace layerkit {

// Asking for one that the call lacks throws, so read them outside parallel_for.
class Options {
 public:
  // An integer or a bool is a list of one.
  void add(std::string_view name, std::vector<int64_t> integers) {
    entries_.push_back({std::string(name), std::move(integers), {}});
  }
  void add(std::string_view name, std::string_view text) {
    entries_.push_back({std::string(name), {}, std::string(text)});
  }

  bool has(std::string_view name) const {
    for (const Entry& entry : entries_) {
      if (entry.name == name) return true;
    }
    return false;
  }
  const std::vector<int64_t>& integers(std::string_view name) const { return find(name).integers; }
  int64_t integer(std::string_view name, size_t index = 0) const {
    if (index >= integers(name).size()) refuse(name, "has too few integers");
    return integers(name)[index];
  }
  // It travels as the bits of a float32.
  float real(std::string_view name, size_t index = 0) const {
    const auto bits = static_cast<uint32_t>(integer(name, index));
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }
  bool flag(std::string_view name) const { return integer(name) != 0; }
  const std::string& text(std::string_view name) const { return find(name).text; }

 private:
  struct Entry {
    std::string name;
    std::vector<int64_t> integers;
    std::string text;
  };

  const Entry& find(std::string_view name) const {
    for (const Entry& entry : entries_) {
      if (entry.name == name) return entry;
    }
    refuse(name, "is missing");
  }

  [[noreturn]] __attribute__((cold)) static void refuse(std::string_view name, const char* fault) {
    throw std::invalid_argument("the option " + std::string(name) + " " + fault +
                                ". The native library may be out of date: reinstall layerkit.");
  }

  std::vector<Entry> entries_;
};

}  // namespace layerkit
