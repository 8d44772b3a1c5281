#include "conv/plan_text.h"

namespace layerkit::conv {
namespace {

struct Field {
  const char* name;
  // Several are joined by an x.
  std::initializer_list<Index> numbers;
};

std::string text(std::initializer_list<Field> fields) {
  std::string line;
  for (const Field& field : fields) {
    line.append(" ").append(field.name);
    char separator = '=';
    for (const Index number : field.numbers) {
      (line += std::exchange(separator, 'x')) += std::to_string(number);
    }
  }
  return line;
}

Index kib(Index floats) { return ceil_div(floats * sizeof(float), 1024); }

const char* word(WeightPacking packing) {
  return packing == WeightPacking::kShared ? "weights=shared" : "weights=local";
}

std::string choice(direct::Lanes lanes) {
  if (lanes == direct::Lanes::kGroups) return "direct lanes=groups";
  return lanes == direct::Lanes::kInputs ? "direct lanes=inputs" : "direct lanes=outputs";
}

std::string choice(const winograd::Tiling& tiling) {
  const winograd::Scheme& scheme = *tiling.scheme;
  std::string line = "winograd";
  line += text({{"tile", {scheme.outputs(0), scheme.outputs(1)}},
                {"taps", {scheme.taps[0], scheme.taps[1]}}});
  line += " axes=";
  for (const size_t axis : {tiling.order.down, tiling.order.across}) line += "NDHW"[axis];
  return line;
}

std::string blocks(const direct::ChannelLayout& layout, const direct::Boxes& boxes) {
  const Extents& box = boxes.extents();
  return text({{"box", {box[0], box[1], box[2], box[3]}},
               {"boxes", {boxes.count()}},
               {"channel_blocks", {Index(layout.blocks.size())}}});
}

std::string blocks(const winograd::Tiling& tiling, const winograd::InputLayout& input) {
  return text({{"tile_block", {tiling.most_planes, tiling.most_tiles}},
               {"tile_blocks", {tiling.blocks()}},
               {"packed_input_kib", {kib(input.size)}}});
}

std::string line(const direct::Plan& plan) {
  return choice(plan.layout.lanes) + " " + word(plan.packing) + blocks(plan.layout, plan.boxes) +
         text({{"packed_input_kib", {kib(plan.packed_input_size)}},
               {"phases", {Index(plan.phases.size())}},
               {"tasks", {plan.tasks()}}});
}

std::string line(const direct::GradientPlan& plan) {
  return choice(plan.layout.lanes) + blocks(plan.layout, plan.boxes) +
         text({{"packed_input_kib", {kib(plan.input.size())}},
               {"slices", {plan.slices}},
               {"tasks", {plan.tasks()}}});
}

std::string line(const winograd::Plan& plan) {
  return choice(plan.tiling) + " " + word(plan.packing) + blocks(plan.tiling, plan.input) +
         text({{"panels", {Index(plan.panels.size())}}, {"tasks", {plan.tasks()}}});
}

std::string line(const winograd::GradientPlan& plan) {
  return choice(plan.tiling) + blocks(plan.tiling, plan.input) +
         text({{"channel_blocks", {Index(plan.blocks.size())}},
               {"slices", {plan.slices}},
               {"tasks", {plan.tasks()}}});
}

}  // namespace

std::string describe(const Plan& plan) {
  std::string lines;
  for (const winograd::Plan& part : plan.winograd) (lines += line(part)) += '\n';
  if (plan.direct) (lines += line(*plan.direct)) += '\n';
  return lines;
}

std::string describe(const GradientPlan& plan) {
  return std::visit([](const auto& method) { return line(method); }, plan) += '\n';
}

Forced::Forced(std::string_view words) {
  while (!words.empty()) {
    const std::string_view next = words.substr(0, words.find(' '));
    words.remove_prefix(std::min(next.size() + 1, words.size()));
    if (next == word(WeightPacking::kShared)) {
      packing_ = WeightPacking::kShared;
    } else if (next == word(WeightPacking::kLocal)) {
      packing_ = WeightPacking::kLocal;
    } else if (!next.empty()) {
      words_.emplace_back(next);
    }
  }
}

bool Forced::allows(direct::Lanes lanes) { return words_.empty() || has_all_words(choice(lanes)); }

bool Forced::allows(const winograd::Tiling& tiling) {
  return words_.empty() || has_all_words(choice(tiling));
}

bool Forced::has_all_words(const std::string& candidate) {
  const std::string padded = " " + candidate + " ";
  for (const std::string& each : words_) {
    if (padded.find(" " + each + " ") == std::string::npos) {
      refused_.insert(candidate);
      return false;
    }
  }
  return is_met_ = true;
}

void Forced::check_met() const {
  if (words_.empty() || is_met_) return;
  std::string message = "no plan has the forced words '";
  for (const std::string& each : words_) (message += each) += ' ';
  message.back() = '\'';
  message += ". The candidates for this call are:";
  for (const std::string& candidate : refused_) (message += "\n  ") += candidate;
  throw std::invalid_argument(message);
}

}  // namespace layerkit::conv
