// Threads that stay together over many short loops.
//
// A recurrence runs thousands of loops of a few microseconds each, and waking a pool's thread takes
// longer than that. So a team enters parallel_for once: its first thread leads, and the others spin
// until there are tasks to claim. The leader waits only for tasks that were claimed, never for a
// member to arrive, so a busy pool makes the team smaller but cannot deadlock it.
#pragma once

#include <atomic>

#include "kernel.h"
#include "scratch.h"

namespace layerkit::recurrent {

class Team {
 public:
  // Calls lead(team) once, with at most `size` threads in the team. `lead` must not throw.
  template <typename Lead>
  static void gather(const Workers& workers, Index size, const Lead& lead) {
    Team team(size);
    std::atomic<bool> has_leader{false};
    workers.parallel_for(size, [&](Index, Index member) {
      if (has_leader.exchange(true)) return team.follow(member);
      team.leader_ = member;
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
      for (Index task = 0; task < tasks; ++task) body(task, leader_);
      return;
    }
    body_ = &body;
    invoke_ = [](const void* body, Index task, Index member) {
      (*static_cast<const Body*>(body))(task, member);
    };
    shares_.deal(tasks);
    work(leader_);
    shares_.wait();
  }

 private:
  explicit Team(Index size) : shares_(size) {}

  void follow(Index member) {
    for (Index spins = 0; !dismissed_.load(std::memory_order_relaxed); relax(spins++)) {
      if (!shares_.has_work(member)) continue;
      work(member);
      spins = 0;
    }
  }

  void work(Index member) {
    shares_.work(member, [&](Index task) { invoke_(body_, task, member); });
  }

  Shares shares_;
  Index leader_ = 0;
  alignas(kCacheLineBytes) std::atomic<bool> dismissed_{false};
  alignas(kCacheLineBytes) const void* body_ = nullptr;
  void (*invoke_)(const void*, Index, Index) = nullptr;
};

}  // namespace layerkit::recurrent
