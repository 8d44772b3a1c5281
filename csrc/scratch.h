// Working memory for a kernel, recycled between calls: a fresh page costs a fault.
#pragma once

#include <cstddef>
#include <cstring>
#include <map>
#include <mutex>
#include <new>

#include "kernel.h"

namespace layerkit {

// A distance of at least `floats` that is an odd number of cache lines, so that things so far apart
// spread over all the sets of a cache.
constexpr Index spread(Index floats) { return (ceil_div(floats, kLineFloats) | 1) * kLineFloats; }

// Keeps the blocks that no call is using, up to a limit.
class BlockCache {
 public:
  struct Block {
    size_t bytes;
    void* data;
  };

  static BlockCache& instance() {
    // Never destroyed: a kernel may still be running when the process exits.
    static BlockCache* cache = new BlockCache;
    return *cache;
  }

  Block take(size_t bytes) {
#if defined(__SANITIZE_ADDRESS__)
    // Exact and never reused, so that a step outside is seen. What is read unwritten is NaN.
    return {bytes, std::memset(::operator new(bytes, kAlignment), 0xff, bytes)};
#endif
    // Few distinct sizes, so that blocks suit later calls.
    size_t rounded = kSmallestBytes;
    while (rounded < bytes) rounded *= 2;
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      // The block that was freed last is the likeliest to be in cache.
      if (auto [first, end] = idle_.equal_range(rounded); first != end) {
        const Block block{rounded, (--end)->second};
        idle_.erase(end);
        idle_bytes_ -= rounded;
        return block;
      }
    }
    return {rounded, ::operator new(rounded, kAlignment)};
  }

  void give_back(Block block) {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (idle_bytes_ + block.bytes >= kMostIdleBytes) {
      ::operator delete(block.data, kAlignment);
    } else {
      idle_.emplace(block.bytes, block.data);
      idle_bytes_ += block.bytes;
    }
  }

 private:
#if defined(__SANITIZE_ADDRESS__)
  static constexpr size_t kMostIdleBytes = 0;
#else
  static constexpr size_t kMostIdleBytes = size_t{256} << 20;
#endif
  static constexpr size_t kSmallestBytes = 4096;
  static constexpr std::align_val_t kAlignment{kCacheLineBytes};

  std::mutex mutex_;
  std::multimap<size_t, void*> idle_;
  size_t idle_bytes_ = 0;
};

// `parts` uninitialised arrays of `size` elements, such as one for each worker. Each starts on a
// cache line. Make it outside parallel_for, since it throws when memory runs out.
template <typename T = float>
class Scratch {
 public:
  explicit Scratch(Index size, Index parts = 1)
      : block_(BlockCache::instance().take(round_up(size * sizeof(T), kCacheLineBytes) * parts)),
        // Spread over the whole block, a worker's part is where its core had one before.
        pitch_(block_.bytes / std::max<Index>(parts, 1) / kCacheLineBytes * kCacheLineBytes) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { BlockCache::instance().give_back(block_); }

  T* part(Index index = 0) const {
    return reinterpret_cast<T*>(static_cast<char*>(block_.data) + index * pitch_);
  }

 private:
  BlockCache::Block block_;
  // In bytes.
  Index pitch_;
};

}  // namespace layerkit
