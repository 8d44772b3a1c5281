// What attention's two passes share: their operands, and the scores of a block of queries and keys.
//
// The lanes of a vector hold keys. layerkit/_attention/definition.py has the mathematics.
#pragma once

#include "exponential.h"
#include "gemm/strided.h"

namespace layerkit::attention {

// A block's scores and their gradients stay in the second-level cache, and a row in the first.
constexpr Index kBlockQueries = 48, kBlockKeys = 384;

// An operand whose batch axes broadcast. In each entry of the batch it is a matrix.
class Operand {
 public:
  // Its rows lie along `row_axis` and its columns along the last. The others are the batch axes.
  Operand(const Tensor& tensor, size_t row_axis, size_t skipped_axes = 0);

  // `entry` has an index for each batch axis.
  template <typename T = float>
  T* at(const std::vector<Index>& entry, Index row = 0) const {
    Index offset = row * row_pitch;
    for (size_t axis = 0; axis < entry.size(); ++axis) offset += entry[axis] * pitches[axis];
    return static_cast<T*>(data) + offset;
  }
  Matrix rows(const std::vector<Index>& entry, Index first = 0) const {
    return {at(entry, first), row_pitch};
  }

  void* data;
  std::vector<Index> batch, pitches;
  // A pitch is zero where the operand broadcasts.
  Index row_count, row_pitch, columns, size = 1;
};

// One thing that is done to the scores, or after the softmax to the weights.
struct Edit {
  enum Kind { kAdd, kMask, kOrder } kind;
  // What a hidden entry becomes.
  float fill;
  // Floats to add, booleans, or integers: a query sees the keys whose second is at most its first.
  std::vector<Operand> operands;
};

// The inputs are the queries, keys and values, then the operands of each edit.
class Problem {
 public:
  explicit Problem(const Call& call);

  static OptionNames options() { return {"token_axis", "edits", "fills", "score_edits"}; }

  // From an index of the batch to one for each of its axes.
  void locate(Index index, std::vector<Index>& entry) const;

  // The keys that any of these queries may see. The others all have a score of at most `most_fill`.
  Range visible_keys(const std::vector<Index>& entry, Range queries) const;
  // Whether those others have a weight of zero in a row with this greatest score.
  bool are_others_zero(float greatest) const { return most_fill_ - greatest < -128; }

  // The edited scores, with −∞ in the lanes past the last key. `keys` starts on a vector.
  void score(const std::vector<Index>& entry, Range queries, Strips transposed_keys, Range keys,
             Matrix scores) const;
  // Applies an edit to one query's row. A mask writes `fill`.
  void apply(const Edit& edit, float fill, const std::vector<Index>& entry, Index query, Range keys,
             float* row) const;

  const size_t token_axis;
  const Operand q, k, v;
  const Index entries;
  std::vector<Edit> score_edits, weight_edits;
  // The first input that is not one of those.
  size_t later_inputs = 3;

 private:
  // The edits from here on are masks.
  size_t last_masks_ = 0;
  float most_fill_ = -__builtin_inff();
};

// Both fill the last vector with zeros.
void pack_rows(Matrix from, Index rows, Index columns, Strips to);
void pack_columns(Matrix from, Index rows, Index columns, Strips to);

// Calls body(block) for some keys, in nearly equal blocks that start on vectors.
template <typename Body>
void for_each_key_block(Range keys, const Body& body) {
  const Index size =
      round_up(ceil_div(keys.size(), ceil_div(keys.size(), kBlockKeys) + !keys.size()), kLanes);
  for (Index first = keys.first; first < keys.end; first += size) {
    body(Range{first, std::min(first + size, keys.end)});
  }
}

LAYERKIT_INLINE void copy_floats(float* to, const float* from, Index count, float factor = 1) {
  for (Index at = 0; at < count; at += kLanes) store(to + at, load(from + at) * factor, count - at);
}

}  // namespace layerkit::attention
