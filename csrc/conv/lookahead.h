// Cache lines that a task will soon need, fetched a few at a time between tiles of a product.
//
// Copies and transforms touch memory in short runs that the hardware does not foresee, and would
// wait for it half of their time. The products between them leave memory idle.
#pragma once

#include <utility>

#include "scratch.h"

namespace layerkit::conv {

constexpr Index kLineFloats = kCacheLineBytes / sizeof(float);

class Lookahead {
 public:
  Lookahead(const float** room, Index capacity)
      : next_(room), end_(room), limit_(room + capacity) {}

  // What does not fit is left out: it would not fit the cache either.
  void add(const float* array, const Index* offsets, Index count) {
    count = std::min<Index>(count, limit_ - end_);
    for (Index index = 0; index < count; ++index) end_[index] = array + offsets[index];
    end_ += count;
  }

  // One of the two pitches is 1.
  void add_matrix(const float* first, Index rows, Index row_pitch, Index columns,
                  Index column_pitch) {
    if (column_pitch > 1) {
      std::swap(rows, columns);
      row_pitch = column_pitch;
    }
    if (row_pitch == columns) columns *= std::exchange(rows, 1);
    for (Index row = 0; row < rows; ++row) {
      for (Index column = 0; column < columns && end_ != limit_; column += kLineFloats) {
        *end_++ = first + row * row_pitch + column;
      }
    }
  }

  // Paces the fetches to end after so many tiles.
  void spread_over(Index tiles) {
    per_tile_ = std::min(ceil_div(end_ - next_, std::max<Index>(tiles, 1)), kMostPerTile);
  }

  void fetch_some() {
    const float** const stop = next_ + std::min<Index>(per_tile_, end_ - next_);
    for (const float** line = next_; line != stop; ++line) __builtin_prefetch(*line, 0, 2);
    next_ = stop;
  }

 private:
  // More would wait for each other.
  static constexpr Index kMostPerTile = 24;

  const float **next_, **end_, **limit_;
  Index per_tile_ = 0;
};

// Room for one Lookahead on each worker.
class Lookaheads {
 public:
  // Half of a small second-level cache.
  static constexpr Index kMostLines = 4096;

  explicit Lookaheads(Index workers) : room_(kMostLines, workers) {}

  Lookahead empty(Index worker) const { return {room_.part(worker), kMostLines}; }

 private:
  Scratch<const float*> room_;
};

}  // namespace layerkit::conv
