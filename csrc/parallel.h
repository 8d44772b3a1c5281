// Parallel loops on a thread pool that the caller may itself be running on.
//
// Waiting for a task to start, or at a barrier, could deadlock there. So the caller and its helpers
// claim iterations (shares.h), the caller waits only for iterations that were claimed, and a
// helper that starts late finds none and leaves.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>

#include "shares.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace layerkit {

// Subnormal numbers count as zero within its scope, as they do in XLA's own code. On many CPUs they
// would be a hundred times slower.
class FlushSubnormals {
 public:
#if defined(__x86_64__)
  FlushSubnormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | kFlushResults | kFlushOperands); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kFlushResults = 1 << 15, kFlushOperands = 1 << 6;
  unsigned saved_;
#elif defined(__aarch64__)
  FlushSubnormals() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" : : "r"(saved_ | kFlushToZero));
  }
  ~FlushSubnormals() { asm volatile("msr fpcr, %0" : : "r"(saved_)); }

 private:
  static constexpr uint64_t kFlushToZero = 1 << 24;
  uint64_t saved_;
#else
  FlushSubnormals() {}
#endif
};

class Workers {
 public:
  using Schedule = std::function<void(int64_t worker, std::function<void()>)>;

  Workers(int64_t count, Schedule schedule)
      : count_(std::max<int64_t>(count, 1)), schedule_(std::move(schedule)) {}

  // How many threads a loop of so many iterations runs on at most, the caller included.
  int64_t count(int64_t iterations = INT64_MAX) const { return std::min(count_, iterations); }

  // For one of so many jobs that run side by side.
  Workers shared_by(int64_t jobs) const { return {(count_ + jobs - 1) / jobs, schedule_}; }

  // Calls body(iteration, worker) for every iteration. No two threads share a `worker`, which is
  // less than count(iterations). `body` must not throw.
  template <typename Body>
  void parallel_for(int64_t iterations, const Body& body) const {
    const FlushSubnormals flush;
    const int64_t threads = count(iterations);
    if (threads <= 1) {
      for (int64_t iteration = 0; iteration < iterations; ++iteration) body(iteration, int64_t{0});
      return;
    }
    const auto shares = std::make_shared<Shares>(threads);
    shares->deal(iterations);
    // `body` dies with the caller's frame, so it is touched only after a successful claim.
    const auto work = [shares, loop = &body](int64_t worker) {
      shares->work(worker, [&](int64_t iteration) { (*loop)(iteration, worker); });
    };
    const int64_t own = shares->join();
    for (int64_t helper = 1; helper < threads; ++helper) {
      schedule_(helper, [work, shares] {
        const FlushSubnormals helper_flush;
        work(shares->join());
      });
    }
    work(own);
    shares->wait();
  }

 private:
  int64_t count_;
  Schedule schedule_;
};

}  // namespace layerkit
