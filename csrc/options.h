// The named settings of a call, from the `options` of Python's `Library.call`.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace layerkit {

// The options that a kernel takes.
struct OptionNames {
  OptionNames(std::initializer_list<std::string> given = {}) : names(given) {}

  friend OptionNames operator+(OptionNames all, const OptionNames& more) {
    all.names.insert(all.names.end(), more.names.begin(), more.names.end());
    return all;
  }

  std::vector<std::string> names;
};

// Asking for one that the call lacks throws, so read them outside parallel_for.
class Options {
 public:
  // An integer or a bool is a list of one.
  void add(std::string_view name, std::vector<int64_t> integers) {
    entries_.push_back({std::string(name), std::move(integers), std::nullopt});
  }
  void add(std::string_view name, std::string_view text) {
    entries_.push_back({std::string(name), {}, std::string(text)});
  }

  Options with(std::string_view name, int64_t value) const {
    Options changed;
    changed.add(name, std::vector{value});
    changed.entries_.insert(changed.entries_.end(), entries_.begin(), entries_.end());
    return changed;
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
  const std::string& text(std::string_view name) const {
    const std::optional<std::string>& text = find(name).text;
    if (!text) refuse(name, "is not a string");
    return *text;
  }
  // A string that must be one of `known`.
  std::string_view choice(std::string_view name,
                          std::initializer_list<std::string_view> known) const {
    const std::string& given = text(name);
    if (!contains(known, given))
      refuse(name, "is '" + given + "', and not one of " + listed(known));
    return given;
  }

  // Some options may be left out, so one with a wrong name would otherwise be passed over.
  void check_names(const OptionNames& known) const {
    for (const Entry& entry : entries_) {
      if (!contains(known.names, entry.name))
        refuse(entry.name, "is not one of " + listed(known.names));
    }
  }

 private:
  struct Entry {
    std::string name;
    std::vector<int64_t> integers;
    std::optional<std::string> text;
  };

  template <typename Names>
  static bool contains(const Names& names, std::string_view name) {
    return std::find(names.begin(), names.end(), name) != names.end();
  }

  template <typename Names>
  static std::string listed(const Names& names) {
    std::string list;
    for (const auto& name : names) (list += list.empty() ? "" : ", ") += name;
    return "(" + list + ")";
  }

  const Entry& find(std::string_view name) const {
    for (const Entry& entry : entries_) {
      if (entry.name == name) return entry;
    }
    refuse(name, "is missing");
  }

  [[noreturn]] __attribute__((cold)) static void refuse(std::string_view name,
                                                        const std::string& fault) {
    throw std::invalid_argument("the option " + std::string(name) + " " + fault +
                                ". The native library may be out of date: reinstall layerkit.");
  }

  std::vector<Entry> entries_;
};

}  // namespace layerkit
