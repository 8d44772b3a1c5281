// The valid steps of a batch in the order in which they run, as in PyTorch's PackedSequence. Masked
// steps cost nothing after this.
//
// Round j holds the j-th valid step of every sequence that has so many, wherever holes and the
// direction put it. Sequences are ranked by falling count of valid steps, so a round's sequences
// are the first ranks, and their states are the first rows of one matrix.
#pragma once

#include <numeric>
#include <vector>

#include "geometry.h"

namespace layerkit::recurrent {

// As in layerkit/recurrent/native.py.
enum Flag : uint8_t { kValid = 1, kRestart = 2, kFrozen = 4 };

struct Step {
  Index sequence, time;
  Index span;  // This step, and the masked ones that follow it in running order.
  uint8_t flags;
};

class PackedSequences {
 public:
  PackedSequences(const uint8_t* flags, Index batch, Index length, bool reverse)
      : flags_(flags), length_(length), reverse_(reverse), counts_(batch), ranking_(batch) {
    for (Index sequence = 0; sequence < batch; ++sequence) {
      for (Index time = 0; time < length; ++time) counts_[sequence] += is_valid(sequence, time);
    }
    std::iota(ranking_.begin(), ranking_.end(), 0);
    std::stable_sort(ranking_.begin(), ranking_.end(),
                     [&](Index a, Index b) { return counts_[a] > counts_[b]; });
    for (Index round = 0, active = batch; batch > 0 && round < count(0); ++round) {
      while (count(active - 1) <= round) --active;
      starts_.push_back(starts_.back() + active);
    }
    steps_.resize(starts_.back());
    for (Index rank = 0; rank < batch; ++rank) {
      Step* latest = nullptr;
      for (Index position = 0, round = 0; position < length; ++position) {
        const Index sequence = ranking_[rank], time = time_at(position);
        if (is_valid(sequence, time)) {
          latest = &steps_[starts_[round++] + rank];
          *latest = {sequence, time, 0, flags_at(sequence, time)};
        }
        if (latest) ++latest->span;
      }
    }
  }

  Index rounds() const { return starts_.size() - 1; }
  Index sequence(Index rank) const { return ranking_[rank]; }
  Index count(Index rank) const { return counts_[ranking_[rank]]; }
  // How many sequences take part in a round.
  Index active(Index round) const { return round < rounds() ? start(round + 1) - start(round) : 0; }
  // Steps are numbered by round, then by rank.
  Index start(Index round) const { return starts_[round]; }
  Range steps_of(Range rounds) const { return {start(rounds.first), start(rounds.end)}; }
  const Step& step(Index number) const { return steps_[number]; }

  // Calls body(rank, step) for those of the ranks that take part in a round.
  template <typename Body>
  void for_each_step(Index round, Range ranks, const Body& body) const {
    const Index end = std::min(ranks.end, active(round));
    for (Index rank = ranks.first; rank < end; ++rank) body(rank, step(start(round) + rank));
  }

  Index direction() const { return reverse_ ? -1 : 1; }
  Index time_at(Index position) const { return reverse_ ? length_ - 1 - position : position; }
  uint8_t flags_at(Index sequence, Index time) const { return flags_[sequence * length_ + time]; }
  bool is_valid(Index sequence, Index time) const { return flags_at(sequence, time) & kValid; }

  // The first round in which any step is differentiated.
  Index first_live_round() const {
    const auto is_live = [](const Step& step) { return !(step.flags & kFrozen); };
    const Index number = std::find_if(steps_.begin(), steps_.end(), is_live) - steps_.begin();
    return std::upper_bound(starts_.begin(), starts_.end(), number) - starts_.begin() - 1;
  }

  // Cuts the rounds from `first` on into blocks of at most `most_steps`, which no round exceeds.
  std::vector<Range> blocks(Index first, Index most_steps) const {
    std::vector<Range> cuts;
    for (Index end = first; first < rounds(); first = end) {
      while (end < rounds() && start(end + 1) - start(first) <= most_steps) ++end;
      cuts.push_back({first, end});
    }
    return cuts;
  }

 private:
  const uint8_t* flags_;
  Index length_;
  bool reverse_;
  std::vector<Index> counts_, ranking_, starts_{0};
  std::vector<Step> steps_;
};

}  // namespace layerkit::recurrent
