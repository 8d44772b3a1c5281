// Attention's gradients. Each block's weights are made again, from the rows' saved statistics.
//
//   task: some entries of the batch, part of their queries
//     entry               packs the keys and values, and sums their gradients, transposed
//       block of queries  sums their gradient
//         block of keys   five products
//
// A task adds only to results that are its own: there is a copy of the keys' and the values'
// gradients for each part, and of a bias's for each slice of the entries that share it. Python
// chooses their numbers from the shapes, and adds them up.
#include "attention/scores.h"

namespace layerkit::attention {
namespace {

class Backward : Problem {
 public:
  explicit Backward(const Call& call) : Problem(call), call_(call) {
    std::vector<bool> is_shared(q.batch.size());
    for (size_t index = 0; index < score_edits.size(); ++index) {
      d_biases_.emplace_back();
      if (!call.options.integer("wanted", index)) continue;
      const Tensor& result = call.results.at(3 + wanted_++);
      std::fill_n(result.as(), result.size(), 0.f);
      slices_ = result.shape[0];
      const Operand& bias = d_biases_.back().emplace(result, 1 + q.batch.size(), 1);
      for (size_t axis = 0; axis < q.batch.size(); ++axis) {
        if (bias.batch[axis] == 1) is_shared[axis] = true;
      }
    }
    for (size_t axis = 0; axis < q.batch.size(); ++axis) {
      (is_shared[axis] ? shared_axes_ : own_axes_).push_back(axis);
      if (is_shared[axis]) shared_ *= q.batch[axis];
    }
  }

  void run() const {
    call_.workers.parallel_for(entries / shared_ * slices_ * parts_, [&](Index task, Index worker) {
      std::vector<Index>& entry = entries_[worker];
      const Index part = task % parts_, slice = task / parts_ % slices_;
      locate(task / parts_ / slices_, own_axes_, entry);
      const Range own = part_of(shared_, slices_, slice);
      for (Index index = own.first; index < own.end; ++index) {
        locate(index, shared_axes_, entry);
        run_entry({entry, slice, worker}, part);
      }
    });
  }

 private:
  struct Job {
    const std::vector<Index>& entry;
    Index slice, worker;
  };

  void locate(Index index, const std::vector<size_t>& axes, std::vector<Index>& entry) const {
    for (auto axis = axes.rbegin(); axis != axes.rend(); index /= q.batch[*axis++]) {
      entry[*axis] = index % q.batch[*axis];
    }
  }

  void run_entry(const Job& job, Index part) const {
    const Index count = k.row_count, worker = job.worker;
    pack_columns(k.rows(job.entry), count, k.columns, keys_.from(0, worker * key_vectors_));
    pack_columns(v.rows(job.entry), count, v.columns, values_.from(0, worker * key_vectors_));
    pack_rows(k.rows(job.entry), count, k.columns, key_rows_.from(0, worker * vectors_));
    const Matrix d_keys = d_keys_.from(worker * k.columns);
    const Matrix d_values = d_values_.from(worker * v.columns);
    std::fill_n(d_keys.data, k.columns * d_keys.pitch, 0.f);
    std::fill_n(d_values.data, v.columns * d_values.pitch, 0.f);
    for (Index block = part; block < blocks_; block += parts_) {
      run_block(job, part_of(q.row_count, blocks_, block));
    }
    store_transposed(d_keys, dk_, job.entry, part);
    store_transposed(d_values, dv_, job.entry, part);
  }

  static void store_transposed(Matrix from, const Operand& result, const std::vector<Index>& entry,
                               Index part) {
    const Matrix to{result.at(entry) + part * result.size, result.row_pitch};
    for (Index first = 0; first < result.row_count; first += kLanes) {
      for (Index column = 0; column < result.columns; column += kLanes) {
        std::array<Vec, kLanes> square;
        for (Index n = 0; n < kLanes; ++n) {
          square[n] = column + n < result.columns ? load(from.row(column + n) + first) : Vec{};
        }
        square = transposed(square);
        for (Index n = 0; n < std::min(kLanes, result.row_count - first); ++n) {
          store(to.row(first + n) + column, square[n], result.columns - column);
        }
      }
    }
  }

  void run_block(const Job& job, Range queries) const {
    // Σ dy·y is the sum over keys of each weight times its gradient.
    float means[kBlockQueries], least = __FLT_MAX__;
    const Matrix d_queries = d_queries_.from(job.worker * kBlockQueries);
    for (Index row = 0, query = queries.first; query < queries.end; ++row, ++query) {
      const float *y = y_.at(job.entry, query), *dy = dy_.at(job.entry, query);
      Vec sum{};
      for (Index at = 0; at < v.columns; at += kLanes) {
        sum += load(y + at, v.columns - at) * load(dy + at, v.columns - at);
      }
      means[row] = sum_lanes(sum);
      least = std::min(least, *statistics_.at(job.entry, query));
      zero_vectors(d_queries.row(row), q.columns);
    }
    const Range keys =
        are_others_zero(least) ? visible_keys(job.entry, queries) : Range{0, k.row_count};
    for_each_key_block(keys, [&](Range own) { add_keys(job, queries, own, means); });
    for (Index row = 0; row < queries.size(); ++row) {
      copy_floats(dq_.at(job.entry, queries.first + row), d_queries.row(row), q.columns);
    }
  }

  void add_keys(const Job& job, Range queries, Range keys, const float* means) const {
    const Index rows = queries.size(), vectors = ceil_div(keys.size(), kLanes);
    const Index worker = job.worker, strip = keys.first / kLanes;
    const Matrix weights = weights_.from(worker * kBlockQueries);
    const Matrix d_scores = d_scores_.from(worker * kBlockQueries);
    const Matrix dy = dy_.rows(job.entry, queries.first);
    score(job.entry, queries, keys_.from(0, worker * key_vectors_), keys, weights);
    multiply({rows, v.columns, vectors}, dy, values_.from(0, worker * key_vectors_ + strip), {},
             d_scores);
    for (Index row = 0; row < rows; ++row) {
      through_softmax(job, queries.first + row, keys, means[row], weights.row(row),
                      d_scores.row(row));
    }
    const Matrix d_queries = d_queries_.from(worker * kBlockQueries);
    multiply({rows, keys.size(), vectors_}, d_scores, key_rows_.from(keys.first, worker * vectors_),
             d_queries, d_queries);
    accumulate_transposed({k.columns, rows, vectors}, q.rows(job.entry, queries.first), d_scores,
                          kLanes, d_keys_.from(worker * k.columns, strip));
    accumulate_transposed({v.columns, rows, vectors}, dy, weights, kLanes,
                          d_values_.from(worker * v.columns, strip));
  }

  // Turns a row of scores into weights, and the gradient of those into that of the product.
  void through_softmax(const Job& job, Index query, Range keys, float mean, float* row,
                       float* gradient) const {
    const float* const saved = statistics_.at(job.entry, query);
    const float top = saved[0], reciprocal = 1 / saved[1];
    for (const Edit& edit : weight_edits) apply(edit, 0, job.entry, query, keys, gradient);
    for_each_group(round_up(keys.size(), kLanes), [&](Index at, auto load) LAYERKIT_INLINE_LAMBDA {
      const auto weights = exp<false>(load(row + at) - top) * reciprocal;
      store(row + at, weights);
      store(gradient + at, weights * (load(gradient + at) - mean));
    });
    for (const Edit& edit : weight_edits) apply(edit, 0, job.entry, query, keys, row);
    for (size_t index = score_edits.size(); index-- > 0;) {
      if (score_edits[index].kind != Edit::kAdd) {
        apply(score_edits[index], 0, job.entry, query, keys, gradient);
      } else if (const std::optional<Operand>& bias = d_biases_[index]) {
        add_to_bias(bias->at(job.entry, query) + job.slice * bias->size, bias->columns, keys,
                    gradient);
      }
    }
  }

  static void add_to_bias(float* to, Index columns, Range keys, const float* gradient) {
    const Index count = keys.size();
    if (columns == 1) {
      for (Index at = 0; at < count; at += kLanes)
        *to += sum_lanes(load(gradient + at, count - at));
      return;
    }
    to += keys.first;
    for (Index at = 0; at < count; at += kLanes) {
      store(to + at, load(to + at, count - at) + load(gradient + at), count - at);
    }
  }

  const Call& call_;
  const Operand y_{call_.inputs.at(later_inputs), token_axis};
  const Operand statistics_{call_.inputs.at(later_inputs + 1), token_axis};
  const Operand dy_{call_.inputs.at(later_inputs + 2), token_axis};
  const Operand dq_{call_.results[0], token_axis};
  const Operand dk_{call_.results[1], token_axis + 1, 1}, dv_{call_.results[2], token_axis + 1, 1};
  // One for each edit of the scores.
  std::vector<std::optional<Operand>> d_biases_;
  std::vector<size_t> own_axes_, shared_axes_;
  Index wanted_ = 0, shared_ = 1, slices_ = 1;
  const Index parts_ = call_.results[1].shape[0], blocks_ = ceil_div(q.row_count, kBlockQueries);
  const Index threads_ = call_.workers.count(entries * parts_);
  const Index key_vectors_ = ceil_div(k.row_count, kLanes), vectors_ = ceil_div(k.columns, kLanes);
  // One part for each worker.
  const OwnedStrips keys_{k.columns, threads_ * key_vectors_},
      values_{v.columns, threads_ * key_vectors_};
  const OwnedStrips key_rows_{k.row_count, threads_ * vectors_};
  const OwnedMatrix d_keys_{threads_ * k.columns, key_vectors_},
      d_values_{threads_ * v.columns, key_vectors_};
  const OwnedMatrix d_queries_{threads_ * kBlockQueries, vectors_};
  const OwnedMatrix weights_{threads_ * kBlockQueries, kBlockKeys / kLanes};
  const OwnedMatrix d_scores_{threads_ * kBlockQueries, kBlockKeys / kLanes};
  mutable std::vector<std::vector<Index>> entries_{size_t(threads_), q.batch};
};

// The forward pass's inputs and results, dy -> dq, the copies of dk, of dv and of each wanted
// bias's
void attention_backward(const Call& call) { Backward(call).run(); }

LAYERKIT_KERNEL(attention_backward, Problem::options() + OptionNames{"wanted"});

}  // namespace
}  // namespace layerkit::attention
