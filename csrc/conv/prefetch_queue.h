// Cache lines that a task will soon need, fetched a few at a time between register tiles.
//
// Packing and Winograd's transforms touch memory in short runs that the hardware does not foresee,
// and would wait for it half of their time. The GEMMs between them leave memory idle.
#pragma once

#include <utility>

#include "scratch.h"

namespace layerkit::conv {

// An `Array` is any reader or writer of io.h. What does not fit the queue is left out: it would not
// fit the cache either.
class PrefetchQueue {
 public:
  // Half of a small second-level cache.
  static constexpr Index kCapacity = 4096;
  using Entry = const void*;

  // An empty queue, in room for kCapacity entries.
  explicit PrefetchQueue(Entry* room) : next_(room), end_(room), limit_(room + kCapacity) {}

  template <typename Array>
  void add(const Array array, const Index* offsets, Index count) {
    count = std::min<Index>(count, limit_ - end_);
    for (Index index = 0; index < count; ++index) end_[index] = array.address(offsets[index]);
    end_ += count;
  }

  // One of the two pitches is 1.
  template <typename Array>
  void add_matrix(const Array array, Index first, Index rows, Index row_pitch, Index columns,
                  Index column_pitch) {
    if (column_pitch > 1) {
      std::swap(rows, columns);
      row_pitch = column_pitch;
    }
    if (row_pitch == columns) columns *= std::exchange(rows, 1);
    Entry* end = end_;
    for (Index row = 0; row < rows; ++row) {
      for (Index column = 0; column < columns && end != limit_; column += kLineFloats) {
        *end++ = array.address(first + row * row_pitch + column);
      }
    }
    end_ = end;
  }

  // Paces the fetches to end after so many register tiles.
  void spread_over(Index register_tiles) {
    at_once_ = std::min(ceil_div(end_ - next_, std::max<Index>(register_tiles, 1)), kMostAtOnce);
  }

  void fetch_some() {
    Entry* const stop = next_ + std::min<Index>(at_once_, end_ - next_);
    for (Entry* line = next_; line != stop; ++line) __builtin_prefetch(*line, 0, 2);
    next_ = stop;
  }

 private:
  // More would wait for each other.
  static constexpr Index kMostAtOnce = 24;

  Entry *next_, *end_, *limit_;
  Index at_once_ = 0;
};

}  // namespace layerkit::conv
