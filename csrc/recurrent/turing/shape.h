// The sizes of a Neural Turing Machine's memory and heads. layerkit/recurrent/turing/heads.py says
// what each number that a head is told means.
#pragma once

#include "kernel.h"

namespace layerkit::recurrent {

// A sequence's *bank* is one part of its state: the memory's columns, then the weights of the read
// heads and of the write heads, each as a run of `rows` floats. Vectors thus lie along the rows,
// which are many, and not along the few columns.
struct MemoryShape {
  static constexpr Index kScalars = 3;  // Key strength, interpolation gate and sharpening.

  // All is zero for a layer without the option.
  explicit MemoryShape(const Options& options) {
    if (!options.has("memory")) return;
    Index index = 0;
    for (Index* size : {&rows, &columns, &reads, &writes, &shifts}) {
      *size = options.integer("memory", index++);
    }
  }

  explicit operator bool() const { return rows > 0; }
  Index heads() const { return reads + writes; }
  Index bank_size() const { return (columns + heads()) * rows; }
  Index weights_at(Index head) const { return (columns + head) * rows; }
  // The numbers of one step: those read, those that erase and add, and those that address.
  Index recalled() const { return reads * columns; }
  Index edits() const { return writes * 2 * columns; }
  Index controls() const { return heads() * controls_per_head(); }
  Index controls_per_head() const { return kScalars + columns + shifts; }

  Index rows = 0, columns = 0, reads = 0, writes = 0, shifts = 0;
};

}  // namespace layerkit::recurrent
