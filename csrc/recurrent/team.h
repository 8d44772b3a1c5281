// Threads that stay together over many short loops.
//
// A recurrence runs thousands of loops of a few microseconds each, and waking a pool's thread takes
// longer than that. So a team enters parallel_for once: its first thread leads, and the others spin
// until there are tasks to claim. The leader waits only for tasks that were claimed, never for a
// member to arrive, so a busy pool makes the team smaller but cannot deadlock it.
#pragma once

#include <atomic>
#include <thread>
#include <vector>

#include "kernel.h"
#include "scratch.h"

namespace layerkit::recurrent {

class Team {
 public:
  // Calls lead(team) once, with at most `size` threads in the team. `lead` must not throw.
  template <typename Lead>
  static void gather(const Workers& workers, Index size, const Lead& lead) {
    Team team(size);
    workers.parallel_for(size, [&](Index member, Index) {
      if (member > 0) return team.follow(member);
      lead(team);
      team.dismissed_.store(true, std::memory_order_relaxed);
    });
  }

  Index size() const { return shares_.size(); }

  // Calls body(task, member) for every task. Each member starts on its own share of them, the same
  // in every loop, so that what it read last time is still in its cache.
  template <typename Body>
  void for_each(Index tasks, const Body& body) {
    if (tasks <= 1 || size() == 1) {
      for (Index task = 0; task < tasks; ++task) body(task, Index{0});
      return;
    }
    body_ = &body;
    invoke_ = [](const void* body, Index task, Index member) {
      (*static_cast<const Body*>(body))(task, member);
    };
    unfinished_.store(tasks, std::memory_order_relaxed);
    for (Index member = size(); member-- > 0;) {
      const uint64_t first = ceil_div(tasks * member, size());
      const uint64_t end = ceil_div(tasks * (member + 1), size());
      shares_[member].tasks.store(first << 32 | end, std::memory_order_release);
    }
    work(0);
    for (Index spins = 0; unfinished_.load(std::memory_order_acquire) > 0;) relax(spins++);
  }

 private:
  // The first and the end of a range of tasks, 32 bits each.
  struct alignas(kCacheLineBytes) Share {
    std::atomic<uint64_t> tasks{0};
  };

  static constexpr Index kSpinsBeforeYielding = 2000;

  explicit Team(Index size) : shares_(size) {}

  void follow(Index member) {
    for (Index spins = 0; !dismissed_.load(std::memory_order_relaxed); relax(spins++)) {
      const uint64_t own = shares_[member].tasks.load(std::memory_order_relaxed);
      if (is_empty(own)) continue;
      work(member);
      spins = 0;
    }
  }

  // Runs the member's own tasks from the front, then those of the others from the back.
  void work(Index member) {
    Index finished = 0;
    for (Index offset = 0; offset < size(); ++offset) {
      std::atomic<uint64_t>& share = shares_[(member + offset) % size()].tasks;
      for (uint64_t tasks = share.load(std::memory_order_relaxed); !is_empty(tasks);) {
        const uint64_t rest = offset == 0 ? tasks + (uint64_t{1} << 32) : tasks - 1;
        if (!share.compare_exchange_weak(tasks, rest, std::memory_order_acquire)) continue;
        // The loop cannot end, nor its body change, before this task counts as finished.
        invoke_(body_, offset == 0 ? tasks >> 32 : uint32_t(rest), member);
        ++finished;
        tasks = rest;
      }
    }
    if (finished > 0) unfinished_.fetch_sub(finished, std::memory_order_release);
  }

  static bool is_empty(uint64_t tasks) { return tasks >> 32 == uint32_t(tasks); }

  static void relax(Index spins) {
    if (spins >= kSpinsBeforeYielding) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

  std::vector<Share> shares_;
  alignas(kCacheLineBytes) std::atomic<bool> dismissed_{false};
  alignas(kCacheLineBytes) std::atomic<Index> unfinished_{0};
  const void* body_ = nullptr;
  void (*invoke_)(const void*, Index, Index) = nullptr;
};

}  // namespace layerkit::recurrent
