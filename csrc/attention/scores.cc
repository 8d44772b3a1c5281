#include "attention/scores.h"

namespace layerkit::attention {

Operand::Operand(const Tensor& tensor, size_t row_axis, size_t skipped_axes)
    : data(tensor.data), columns(tensor.shape.back()) {
  size = columns;
  for (size_t axis = tensor.shape.size() - 1; axis-- > skipped_axes;) {
    const Index length = tensor.shape[axis], pitch = length == 1 ? 0 : size;
    if (axis == row_axis) {
      row_count = length, row_pitch = pitch;
    } else {
      batch.insert(batch.begin(), length), pitches.insert(pitches.begin(), pitch);
    }
    size *= length;
  }
}

Problem::Problem(const Call& call)
    : token_axis(call.options.integer("token_axis")),
      q(call.inputs[0], token_axis),
      k(call.inputs[1], token_axis),
      v(call.inputs[2], token_axis),
      entries(Tensor{nullptr, q.batch}.size()) {
  const std::vector<Index>& kinds = call.options.integers("edits");
  for (size_t index = 0; index < kinds.size(); ++index) {
    Edit edit{Edit::Kind(kinds[index]), call.options.real("fills", index), {}};
    for (int count = edit.kind == Edit::kOrder ? 2 : 1; count > 0; --count) {
      edit.operands.emplace_back(call.inputs.at(later_inputs++), q.batch.size());
    }
    const bool is_of_scores = Index(index) < call.options.integer("score_edits");
    (is_of_scores ? score_edits : weight_edits).push_back(edit);
    if (!is_of_scores) continue;
    if (edit.kind == Edit::kAdd) last_masks_ = index + 1;
    most_fill_ = edit.kind == Edit::kAdd ? -__builtin_inff() : std::max(most_fill_, edit.fill);
  }
}

void Problem::locate(Index index, std::vector<Index>& entry) const {
  for (size_t axis = entry.size(); axis-- > 0; index /= q.batch[axis]) {
    entry[axis] = index % q.batch[axis];
  }
}

Range Problem::visible_keys(const std::vector<Index>& entry, Range queries) const {
  Range keys{0, k.row_count};
  const auto narrow = [&](const auto& is_seen) {
    while (keys.size() > 0 && !is_seen(keys.end - 1)) --keys.end;
    while (keys.size() > 0 && !is_seen(keys.first)) ++keys.first;
  };
  for (size_t index = last_masks_; index < score_edits.size(); ++index) {
    const Edit& edit = score_edits[index];
    const Operand &first = edit.operands.front(), &last = edit.operands.back();
    if (last.columns == 1) continue;
    if (edit.kind == Edit::kOrder) {
      int32_t latest = INT32_MIN;
      for (Index query = queries.first; query < queries.end; ++query) {
        latest = std::max(latest, *first.at<int32_t>(entry, query));
      }
      const int32_t* places = last.at<int32_t>(entry);
      narrow([&](Index key) { return places[key] <= latest; });
    } else {
      const uint8_t* mask = first.at<uint8_t>(entry, queries.first);
      const Index rows = first.row_pitch ? queries.size() : 1;
      narrow([&](Index key) {
        uint8_t any = 0;
        for (Index row = 0; row < rows; ++row) any |= mask[row * first.row_pitch + key];
        return any != 0;
      });
    }
  }
  if (keys.size() == 0) return {0, 0};
  return {keys.first / kLanes * kLanes, std::min(round_up(keys.end, kLanes), k.row_count)};
}

void Problem::apply(const Edit& edit, float fill, const std::vector<Index>& entry, Index query,
                    Range keys, float* row) const {
  const Operand &first = edit.operands.front(), &last = edit.operands.back();
  const Index count = keys.size(), whole = count / kLanes * kLanes;
  // Replaces each vector by formula(itself, its offset, its lanes that hold a key).
  const auto map = [&](const auto& formula) LAYERKIT_INLINE_LAMBDA {
    for (Index at = 0; at < whole; at += kLanes)
      store(row + at, formula(load(row + at), at, kLanes));
    if (whole < count) store(row + whole, formula(load(row + whole), whole, count - whole));
  };
  if (edit.kind == Edit::kAdd) {
    const float* bias = first.at(entry, query);
    if (first.columns == 1) return map([bias = *bias](Vec s, Index, Index) { return s + bias; });
    bias += keys.first;
    map([=](Vec s, Index at, Index lanes) { return s + load(bias + at, lanes); });
  } else if (last.columns == 1) {
    const bool is_seen = edit.kind == Edit::kMask
                             ? *first.at<uint8_t>(entry, query) != 0
                             : *last.at<int32_t>(entry) <= *first.at<int32_t>(entry, query);
    if (!is_seen) std::fill_n(row, count, fill);
  } else if (edit.kind == Edit::kOrder) {
    const int32_t own = *first.at<int32_t>(entry, query);
    // Integers travel in float vectors, as bits.
    const float* places = last.at(entry) + keys.first;
    map([=](Vec s, Index at, Index lanes) {
      return IntVec(load(places + at, lanes)) > own ? splat(fill) : s;
    });
  } else {
    const uint8_t* mask = first.at<uint8_t>(entry, query) + keys.first;
    map([=](Vec s, Index at, Index lanes) {
      return load_flags(mask + at, lanes) ? s : splat(fill);
    });
  }
}

void Problem::score(const std::vector<Index>& entry, Range queries, Strips transposed_keys,
                    Range keys, Matrix scores) const {
  const Index vectors = ceil_div(keys.size(), kLanes), rest = keys.size() % kLanes;
  multiply({queries.size(), q.columns, vectors}, q.rows(entry, queries.first),
           transposed_keys.from(0, keys.first / kLanes), {}, scores);
  for (Index row = 0; row < queries.size(); ++row) {
    for (const Edit& edit : score_edits) {
      apply(edit, edit.fill, entry, queries.first + row, keys, scores.row(row));
    }
    float* const last = scores.from(row, vectors - 1).data;
    if (rest) store(last, lane_numbers() < int32_t(rest) ? load(last) : splat(-__builtin_inff()));
  }
}

void pack_rows(Matrix from, Index rows, Index columns, Strips to) {
  for (Index row = 0; row < rows; ++row) {
    for (Index at = 0; at < columns; at += kLanes) {
      store(to.at(row, at / kLanes), load(from.row(row) + at, columns - at));
    }
  }
}

void pack_columns(Matrix from, Index rows, Index columns, Strips to) {
  for (Index first = 0; first < rows; first += kLanes) {
    for (Index column = 0; column < columns; column += kLanes) {
      std::array<Vec, kLanes> square;
      for (Index n = 0; n < kLanes; ++n) {
        square[n] = first + n < rows ? load(from.row(first + n) + column, columns - column) : Vec{};
      }
      square = transposed(square);
      for (Index n = 0; n < std::min(kLanes, columns - column); ++n) {
        store(to.at(column + n, first / kLanes), square[n]);
      }
    }
  }
}

}  // namespace layerkit::attention
