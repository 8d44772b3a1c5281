// Cache lines that a task will soon need, fetched one by one inside the GEMMs.
//
// Packing and Winograd's transforms touch memory in short runs that the hardware does not foresee,
// and would wait for it half of their time. The GEMMs between them leave memory idle.
#pragma once

#include <utility>

#include "scratch.h"

namespace layerkit {

// An `Array` is any reader or writer of conv/io.h. What does not fit the queue is left out: it
// would not fit the cache either.
class PrefetchQueue {
 public:
  // Half of a small second-level cache.
  static constexpr Index kCapacity = 4096;
  // With the entries that `put_first` may add.
  static constexpr Index kRoom = kCapacity + 1024;
  using Entry = intptr_t;

  // An empty queue, in room for kRoom entries.
  explicit PrefetchQueue(Entry* room)
      : room_(room), next_(room + kRoom - kCapacity), end_(next_), limit_(room + kRoom) {}

  template <typename Array>
  void add(const Array& array, Index first, const Index* offsets, Index count) {
    count = std::min<Index>(count, limit_ - end_);
    const Entry start = address(array, first), bytes = address(array, first + 1) - start;
    Entry* __restrict const lines = end_;
    // Elements have two bytes or four.
    for (Index index = 0; index < count; ++index)
      lines[index] = start + (offsets[index] << bytes / 2);
    end_ += count;
  }

  // One of the two pitches is 1.
  template <typename Array>
  void add_matrix(const Array& array, Index first, Index rows, Index row_pitch, Index columns,
                  Index column_pitch) {
    if (column_pitch > 1) {
      std::swap(rows, columns);
      row_pitch = column_pitch;
    }
    if (row_pitch == columns) columns *= std::exchange(rows, 1);
    Entry start = address(array, first);
    const Index pitch = address(array, first + row_pitch) - start;
    const Index per_row = ceil_div(address(array, first + columns) - start, kCacheLineBytes);
    for (; rows > 0 && end_ != limit_; --rows, start += pitch) {
      const Index count = std::min<Index>(per_row, limit_ - end_);
      Entry* const lines = std::exchange(end_, end_ + count);
      for (Index line = 0; line < count; ++line) lines[line] = start + line * kCacheLineBytes;
    }
  }

  // Paces the fetches to end after so many register tiles.
  void spread_over(Index register_tiles) {
    at_once_ = usual_ = ceil_div(end_ - next_, std::max<Index>(register_tiles, 1));
  }

  // Also fetches so many floats, before all else, during so many register tiles.
  void put_first(const float* data, Index floats, Index register_tiles) {
    const Index count = std::min<Index>(ceil_div(floats, kLineFloats), next_ - room_);
    Entry* const lines = next_ -= count;
    const Entry start = reinterpret_cast<Entry>(data);
    for (Index line = 0; line < count; ++line) lines[line] = start + line * kCacheLineBytes;
    at_once_ = usual_ + ceil_div(count, std::max<Index>(register_tiles, 1));
  }

  // The lines for one register tile, which fetches one in each of its `turns`. A burst would make
  // the GEMM wait, since only a few misses can be under way.
  std::pair<const Entry*, const Entry*> take(Index turns) {
    const Entry* first = next_;
    next_ += std::min({at_once_, turns, Index(end_ - next_)});
    return {first, next_};
  }

 private:
  template <typename Array>
  static Entry address(const Array& array, Index offset) {
    return reinterpret_cast<Entry>(array.address(offset));
  }

  Entry *room_, *next_, *end_, *limit_;
  // Lines for each register tile: now, and without those that were put first.
  Index at_once_ = 0, usual_ = 0;
};

}  // namespace layerkit
