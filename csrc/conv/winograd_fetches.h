// Which cache lines Winograd's transforms will touch next.
#pragma once

#include "conv/lookahead.h"
#include "conv/tiling.h"

namespace layerkit::conv {

// Plans each worker's fetches for the time in which it multiplies one panel.
class Fetches {
 public:
  Fetches(const Tiling& tiling, const Operands& operands, Index workers)
      : tiling_(tiling), operands_(operands), lookaheads_(workers), offsets_(kMostLines, workers) {}

  // The outputs of one panel, and part `share` of `shares` of the inputs of another bundle, if any.
  Lookahead plan(const Bundle* written, Range outputs, const Bundle* read, Range inputs,
                 Index share, Index shares, Index worker) const {
    const Line& stack = tiling_.stack;
    Lookahead lookahead = lookaheads_.empty(worker);
    Index* offsets = offsets_.part(worker);
    if (written) {
      Index count = 0;
      for (Index pile = written->piles.first; pile < written->piles.end; ++pile) {
        count = list_lines(tiling_.output_patch(pile), outputs, offsets, count);
      }
      for (Index plane = written->planes.first; plane < written->planes.end; ++plane) {
        lookahead.add(operands_.output + plane * stack.output_pitch, offsets, count);
      }
    }
    if (read) {
      Index count = 0;
      const Range piles = part_of(read->piles.size(), shares, share);
      for (Index pile = piles.first; pile < piles.end; ++pile) {
        for (Index phase = 0; phase < tiling_.input_phases(); ++phase) {
          Patch patch = tiling_.input_patch(read->piles.first + pile, phase);
          // The pile before this one holds its first columns.
          if (pile > 0 && (read->piles.first + pile) % tiling_.across.tiles > 0) {
            patch.columns.first = std::max(patch.columns.first, tiling_.scheme->taps[1] - 1);
          }
          count = list_lines(patch, inputs, offsets, count);
        }
      }
      for (Index slot = 0; slot < tiling_.window.slots; ++slot) {
        const Index plane = tiling_.input_plane(*read, slot);
        if (plane >= 0) lookahead.add(operands_.input + plane * stack.input_pitch, offsets, count);
      }
    }
    return lookahead;
  }

 private:
  static constexpr Index kMostLines = Lookaheads::kMostLines;

  static Index list_lines(const Patch patch, Range channels, Index* offsets, Index count) {
    for (Index row = patch.rows.first; row < patch.rows.end; ++row) {
      for (Index column = patch.columns.first; column < patch.columns.end; ++column) {
        const Index voxel = patch.offset + row * patch.row_pitch + column * patch.column_pitch;
        for (Index at = channels.first; at < channels.end && count < kMostLines;
             at += kLineFloats) {
          offsets[count++] = voxel + at;
        }
      }
    }
    return count;
  }

  const Tiling& tiling_;
  const Operands& operands_;
  Lookaheads lookaheads_;
  Scratch<Index> offsets_;
};

}  // namespace layerkit::conv
