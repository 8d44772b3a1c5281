// The iterations of a loop, dealt out in one run for each thread.
//
// A thread works through its own run from the front, and then takes from the back of the others.
// So from layer to layer a core gets the same part of the volume, and finds it in its own caches.
// Where cores do not share their last cache, that is four times as fast as fetching it.
#pragma once

#if defined(__linux__)
#include <sched.h>
#endif

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace layerkit {

// One turn of a loop that waits for another thread.
inline void relax(int64_t spins) {
  constexpr int64_t kSpinsBeforeYielding = 2000;
  if (spins >= kSpinsBeforeYielding) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

class Shares {
 public:
  explicit Shares(int64_t threads) : shares_(threads) {}

  int64_t size() const { return shares_.size(); }

  // Gives the calling thread a share that no other has. A core tends to get the same one each time.
  int64_t join() {
#if defined(__linux__)
    int64_t share = unsigned(sched_getcpu()) % size();
#else
    int64_t share = 0;
#endif
    while (shares_[share].is_taken.exchange(true, std::memory_order_relaxed)) {
      share = (share + 1) % size();
    }
    return share;
  }

  // Fewer than 2³² iterations, once all earlier ones have finished.
  void deal(int64_t iterations) {
    unfinished_.store(iterations, std::memory_order_relaxed);
    for (int64_t share = size(); share-- > 0;) {
      const uint64_t first = iterations * share / size(), end = iterations * (share + 1) / size();
      shares_[share].run.store(first << 32 | end, std::memory_order_release);
    }
  }

  bool has_work(int64_t share) const {
    return !is_empty(shares_[share].run.load(std::memory_order_relaxed));
  }

  // Calls body(iteration) until none is left to claim.
  template <typename Body>
  void work(int64_t own, const Body& body) {
    int64_t finished = 0;
    for (int64_t offset = 0; offset < size(); ++offset) {
      std::atomic<uint64_t>& share = shares_[(own + offset) % size()].run;
      for (uint64_t run = share.load(std::memory_order_relaxed); !is_empty(run);) {
        const uint64_t rest = offset == 0 ? run + (uint64_t{1} << 32) : run - 1;
        if (!share.compare_exchange_weak(run, rest, std::memory_order_acquire)) continue;
        // The loop cannot end, nor its body change, before this iteration counts as finished.
        body(offset == 0 ? run >> 32 : uint32_t(rest));
        ++finished;
        run = rest;
      }
    }
    if (finished > 0) unfinished_.fetch_sub(finished, std::memory_order_release);
  }

  void wait() const {
    for (int64_t spins = 0; unfinished_.load(std::memory_order_acquire) > 0;) relax(spins++);
  }

 private:
  // Each has a cache line of its own.
  struct alignas(64) Share {
    // Its first and its end, 32 bits each.
    std::atomic<uint64_t> run{0};
    std::atomic<bool> is_taken{false};
  };

  static bool is_empty(uint64_t run) { return run >> 32 == uint32_t(run); }

  std::vector<Share> shares_;
  alignas(64) std::atomic<int64_t> unfinished_{0};
};

}  // namespace layerkit
