// The GEMM as recurrent layers and attention call it: on matrices at fixed pitches.
#pragma once

#include "gemm/gemm.h"
#include "geometry.h"
#include "scratch.h"

namespace layerkit {

// The main register tile.
constexpr int kTileRows = std::min(kLanes, kRegisters / 4);
constexpr Index kPanelVectors = 3;

// A matrix cut into strips that are one vector wide, each contiguous from top to bottom. A product
// may take any run of strips as a panel, so one packing serves every register tile.
struct Strips {
  float* data;
  Index pitch;

  float* at(Index row, Index strip) const { return data + strip * pitch + row * kLanes; }
  Strips from(Index first_row, Index first_strip) const {
    return {at(first_row, first_strip), pitch};
  }
};

class OwnedMatrix : public Matrix {
 public:
  OwnedMatrix(Index rows, Index vectors) : memory_(rows * spread(vectors * kLanes)) {
    data = memory_.part();
    pitch = spread(vectors * kLanes);
  }

 private:
  Scratch<> memory_;
};

class OwnedStrips : public Strips {
 public:
  OwnedStrips(Index rows, Index strips) : memory_(strips * spread(rows * kLanes)) {
    data = memory_.part();
    pitch = spread(rows * kLanes);
  }

 private:
  Scratch<> memory_;
};

struct ProductSize {
  Index rows, depth, vectors;
};

// c = start + a b. `start` may be `c` itself, one repeated row, or empty for zero.
void multiply(ProductSize size, Matrix a, Strips b, Matrix start, Matrix c);

// c += aᵀ b. The vectors in a row of `b` are `vector_pitch` apart.
void accumulate_transposed(ProductSize size, Matrix a, Matrix b, Index vector_pitch, Matrix c);
// Likewise, where `size.rows` is a multiple of kLanes.
void accumulate_transposed(ProductSize size, Strips a, Strips b, Matrix c);

}  // namespace layerkit
