// Attention with a running softmax (Milakov and Gimelshein 2018; Dao et al. 2022).
//
//   task: entry of the batch, part of its queries   packs the keys and values
//     block of queries
//       block of keys     the scores; each row's greatest and its sum so far; the weighted values
//
// Keys that a mask hides from a whole block of queries are skipped, unless a row sees so little
// that the mask's fill has a weight.
#include "attention/scores.h"

namespace layerkit::attention {
namespace {

class Forward : Problem {
 public:
  explicit Forward(const Call& call) : Problem(call), call_(call) {}

  void run() const {
    call_.workers.parallel_for(entries * parts_, [&](Index task, Index worker) {
      std::vector<Index>& entry = entries_[worker];
      locate(task / parts_, entry);
      pack_columns(k.rows(entry), k.row_count, k.columns, keys_.from(0, worker * key_vectors_));
      pack_rows(v.rows(entry), v.row_count, v.columns, values_.from(0, worker * vectors_));
      // Under a causal mask, later blocks have more to do, so the parts take turns.
      for (Index block = task % parts_; block < blocks_; block += parts_) {
        run_block(entry, part_of(q.row_count, blocks_, block), worker);
      }
    });
  }

 private:
  struct Rows {
    float greatest[kBlockQueries], sum[kBlockQueries];
    bool has_output = false;
  };

  void run_block(const std::vector<Index>& entry, Range queries, Index worker) const {
    Rows rows;
    // Finite, so that a block which is all −∞ gives zeros, and not NaN.
    std::fill_n(rows.greatest, kBlockQueries, -__FLT_MAX__);
    std::fill_n(rows.sum, kBlockQueries, 0.f);
    const auto add = [&](Range keys) { add_keys(entry, queries, keys, rows, worker); };
    const Range visible = visible_keys(entry, queries);
    for_each_key_block(visible, add);
    const float least = *std::min_element(rows.greatest, rows.greatest + queries.size());
    if (!rows.has_output || !are_others_zero(least)) {
      for_each_key_block({0, visible.first}, add);
      for_each_key_block({visible.end, k.row_count}, add);
    }
    const Operand& output = output_;
    for (Index row = 0, query = queries.first; query < queries.end; ++row, ++query) {
      copy_floats(output.at(entry, query), sums_.row(worker * kBlockQueries + row), v.columns,
                  reciprocal(entry, query, rows.sum[row], worker));
      float* const saved = statistics_.at(entry, query);
      saved[0] = rows.greatest[row], saved[1] = rows.sum[row];
    }
  }

  // A row that is all −∞ has weights of NaN, which give zeros only if later masks hide them all.
  float reciprocal(const std::vector<Index>& entry, Index query, float sum, Index worker) const {
    if (sum != 0) return 1 / sum;
    bool is_seen = false;
    float* const row = scores_.row(worker * kBlockQueries);
    for_each_key_block({0, k.row_count}, [&](Range keys) {
      std::fill_n(row, round_up(keys.size(), kLanes), 1.f);
      for (const Edit& edit : weight_edits) apply(edit, 0, entry, query, keys, row);
      is_seen |= std::count(row, row + keys.size(), 1.f) > 0;
    });
    return is_seen ? __builtin_nanf("") : 0;
  }

  void add_keys(const std::vector<Index>& entry, Range queries, Range keys, Rows& rows,
                Index worker) const {
    const Matrix scores = scores_.from(worker * kBlockQueries);
    const Matrix sums = sums_.from(worker * kBlockQueries);
    const Index floats = round_up(keys.size(), kLanes);
    score(entry, queries, keys_.from(0, worker * key_vectors_), keys, scores);
    // All rows first, so that no exponential waits for its row's greatest.
    float before[kBlockQueries];
    for (Index row = 0; row < queries.size(); ++row) {
      before[row] = rows.greatest[row];
      rows.greatest[row] = greatest(scores.row(row), floats, before[row]);
    }
    for (Index row = 0; row < queries.size(); ++row) {
      float* const own = scores.row(row);
      const float top = rows.greatest[row];
      Vec sum{};
      for_each_group(floats, [&](Index at, auto load) LAYERKIT_INLINE_LAMBDA {
        const auto weights = exp<false>(load(own + at) - top);
        store(own + at, weights);
        sum += sum_members(weights);
      });
      if (rows.has_output && before[row] != top) {
        const float decay = exp<false>(splat(before[row]) - top)[0];
        rows.sum[row] *= decay;
        copy_floats(sums.row(row), sums.row(row), vectors_ * kLanes, decay);
      }
      rows.sum[row] += sum_lanes(sum);
      for (const Edit& edit : weight_edits) apply(edit, 0, entry, queries.first + row, keys, own);
    }
    multiply({queries.size(), keys.size(), vectors_}, scores,
             values_.from(keys.first, worker * vectors_), rows.has_output ? sums : Matrix{}, sums);
    rows.has_output = true;
  }

  // A NaN is passed over here, and shows in the weights.
  static float greatest(const float* scores, Index count, float start) {
    Vec even = splat(start), odd = larger(load(scores + count - kLanes), even);
    for (Index at = 0; at + 2 * kLanes <= count; at += 2 * kLanes) {
      even = larger(load(scores + at), even), odd = larger(load(scores + at + kLanes), odd);
    }
    Vec all = larger(even, odd);
    unrolled<__builtin_ctz(kLanes)>([&](auto bit) LAYERKIT_INLINE_LAMBDA {
      all = larger(all, permuted(all, lane_numbers() ^ (1 << bit)));
    });
    return all[0];
  }

  const Call& call_;
  const Operand output_{call_.results[0], token_axis}, statistics_{call_.results[1], token_axis};
  const Index blocks_ = ceil_div(q.row_count, kBlockQueries);
  // Each part packs the keys again, so there are no more than keep the threads busy.
  const Index parts_ = std::min(ceil_div(4 * call_.workers.count(), entries), blocks_);
  const Index threads_ = call_.workers.count(entries * parts_);
  const Index key_vectors_ = ceil_div(k.row_count, kLanes), vectors_ = ceil_div(v.columns, kLanes);
  // One part for each worker.
  const OwnedStrips keys_{k.columns, threads_ * key_vectors_},
      values_{v.row_count, threads_ * vectors_};
  const OwnedMatrix scores_{threads_ * kBlockQueries, kBlockKeys / kLanes};
  const OwnedMatrix sums_{threads_ * kBlockQueries, vectors_};
  mutable std::vector<std::vector<Index>> entries_{size_t(threads_), q.batch};
};

// queries, keys, values, the edits' operands -> output, each row's greatest score and its sum
void attention(const Call& call) { Forward(call).run(); }

LAYERKIT_KERNEL(attention, Problem::options());

}  // namespace
}  // namespace layerkit::attention
