// What the sequence options do to one part of a state, such as an LSTM's cell, and to its gradient.
//
// `rows` has a row of `size` floats for each rank, padded to whole vectors. The other arrays are
// the caller's. `shown` holds the part at every step, if the caller wants that.
#pragma once

#include "recurrent/layer.h"
#include "recurrent/packing.h"

namespace layerkit::recurrent {

struct Carry {
  // Loads the state that a sequence's first step starts from.
  void start(Index rank) const {
    copy_padded(rows.row(rank), first + layer.packed.sequence(rank) * size, size);
    restart(0, {rank, rank + 1});
  }

  // Loads the initial state for the steps of a round that restart.
  void restart(Index round, Range ranks) const {
    layer.packed.for_each_step(round, ranks, [&](Index rank, const Step& step) {
      if (step.flags & kRestart) copy_padded(rows.row(rank), initial + step.sequence * size, size);
    });
  }

  // Writes the last state, and what the masked steps show.
  void finish(Index rank) const {
    const Index sequence = layer.packed.sequence(rank);
    std::copy_n(rows.row(rank), size, last + sequence * size);
    if (!shown || layer.packed.count(rank) == layer.length) return;
    const float* kept = first + sequence * size;
    for (Index position = 0; position < layer.length; ++position) {
      const Index time = layer.packed.time_at(position);
      float* const now = shown + layer.batch_major(sequence, time) * size;
      if (layer.packed.is_valid(sequence, time)) {
        kept = now;
      } else if (layer.holds) {
        std::copy_n(kept, size, now);
      } else {
        std::fill_n(now, size, 0.f);
      }
    }
  }

  const Layer& layer;
  Index size;
  Matrix rows;
  const float *first, *initial;
  float *last, *shown;
};

// Each array here is the gradient of the `Carry`'s of that name.
struct CarryGradient {
  Range all_units() const { return {0, ceil_div(size, kLanes)}; }

  void start(Index rank) const {
    const Index at = layer.packed.sequence(rank) * size;
    copy_padded(rows.row(rank), last + at, size);
    std::fill_n(initial + at, size, 0.f);
  }

  // Completes the gradient of the states that the steps of a round ended with.
  void receive(Index round, Range ranks, Range units) const {
    layer.packed.for_each_step(round, ranks, [&](Index rank, const Step& step) {
      if (step.flags & kFrozen) return clear(rank, units);
      add_shown(rank, step.time, layer.holds ? step.span : 1, units);
    });
  }

  // A step that restarted came from the initial state, and not from the step before.
  void divert_restarts(Index round, Range ranks) const {
    layer.packed.for_each_step(round, ranks, [&](Index rank, const Step& step) {
      if (!(step.flags & kRestart)) return;
      for (Index unit = 0; unit < size; ++unit) {
        initial[step.sequence * size + unit] += rows.row(rank)[unit];
      }
      clear(rank, all_units());
    });
  }

  // Writes the gradient of the first state, which masked steps at the start may have shown.
  void finish(Index rank) const {
    const PackedSequences& packed = layer.packed;
    const Index sequence = packed.sequence(rank);
    for (Index position = 0; layer.holds && position < layer.length; ++position) {
      if (packed.is_valid(sequence, packed.time_at(position))) break;
      add_shown(rank, packed.time_at(position), 1, all_units());
    }
    if (packed.count(rank) > 0 && packed.step(rank).flags & kFrozen) clear(rank, all_units());
    std::copy_n(rows.row(rank), size, first + sequence * size);
  }

  // Adds the gradient of `count` outputs from `time` on, which all showed the same state.
  void add_shown(Index rank, Index time, Index count, Range units) const {
    for (; shown && count > 0; --count, time += layer.packed.direction()) {
      const float* from = shown + layer.batch_major(layer.packed.sequence(rank), time) * size;
      float* const total = rows.row(rank);
      for (Index unit = units.first * kLanes; unit < units.end * kLanes; unit += kLanes) {
        prefetch(from + unit, -layer.packed.direction() * size);
        store(total + unit, load(total + unit) + load(from + unit, size - unit));
      }
    }
  }

  void clear(Index rank, Range units) const {
    std::fill_n(rows.from(rank, units.first).data, units.size() * kLanes, 0.f);
  }

  const Layer& layer;
  Index size;
  Matrix rows;
  const float *last, *shown;
  float *first, *initial;
};

}  // namespace layerkit::recurrent
