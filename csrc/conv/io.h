// The only code that reads or writes the caller's arrays. All else works on packed floats.
//
// So element types are converted here, and so are the ops that are fused with a convolution: a
// norm and an activation as its input is read, and a scale, a bias, a residual and an activation as
// its output is written. They are chosen at run time, once for many vectors: a template parameter
// of the methods would multiply the time to build.
//
// Offsets and pitches count elements. On the packed side a voxel is always whole vectors.
#pragma once

#include "activation/activation.h"
#include "elements.h"
#include "geometry.h"

namespace layerkit::conv {

// Rows by columns of voxels, all in one sample. `offset` is that of the first one's channel 0.
struct VoxelGrid {
  Index offset, rows, row_pitch, columns, column_pitch;
};

// Where the floats of a grid lie.
struct Packed {
  float* data;
  Index row_pitch, column_pitch;
};

class Expansion;

// A volume that is read: the input, or in a kernel gradient also the output's gradient. Padding
// never passes through it, and so stays zero.
class VoxelReader {
 public:
  // Gives activation((volume - centre) * gain + shift). `affine` is null, or holds those three for
  // each sample, as (samples, 3, channels).
  explicit VoxelReader(const Tensor& volume, const float* affine = nullptr,
                       Activation activation = {})
      : elements_(volume),
        channels_(volume.shape[4]),
        sample_size_(volume.size() / std::max<Index>(volume.shape[0], 1)),
        affine_(affine),
        activation_(activation) {}

  // Gives activation(the expansion's output).
  VoxelReader(const Expansion& expansion, Activation activation)
      : activation_(activation), expansion_(&expansion) {}

  // The array, if its floats can be used where they lie.
  const float* in_place() const {
    return affine_ || !activation_.is_identity() ? nullptr : elements_.floats();
  }

  // Lanes that hold no channel get zero. They may run into the next voxel, which they do not spoil.
  void read(const VoxelGrid& grid, Range channels, const Packed& to) const;

  const void* address(Index offset) const {
    return expansion_ ? expansion_address(offset) : elements_.address(offset);
  }

 private:
  const void* expansion_address(Index offset) const;
  void expand(const VoxelGrid& grid, Range channels, const Packed& to) const;
  void read_voxels(const VoxelGrid& grid, Range channels, const Packed& to) const;

  Elements elements_;
  Index channels_ = 0, sample_size_ = 0;
  const float* affine_ = nullptr;
  Activation activation_;
  const Expansion* expansion_ = nullptr;
};

// The output volume. It takes complete sums, and stores activation(sum * scale + bias + residual).
class VoxelWriter {
 public:
  // `bias`, `scale` and `residual` may be null.
  VoxelWriter(const Tensor& volume, const Tensor* bias, const Tensor* scale, const Tensor* residual,
              Activation activation);

  // It may overwrite all floats in the rows of `sums`.
  void write(const VoxelGrid& grid, Range channels, const Packed& sums) const;
  // Likewise for a list of voxels, whose sums are `pitch` apart.
  void write(const Index* offsets, Index count, Range channels, float* sums, Index pitch) const;
  // Call it at the end of each task.
  void finish() const {
    if (streams_) finish_streaming();
  }

  // Whether writing will read any memory, and where. A streamed output itself is never read.
  bool reads() const { return !streams_ || residual_; }
  const void* address(Index offset) const {
    return (residual_ ? residual_ : elements_).address(offset);
  }

 private:
  template <typename Voxels>
  void write_each(Range channels, const Voxels& voxels, float* all_sums, Index size) const;

  Elements elements_, residual_;
  // With a vector to spare.
  std::vector<float> scale_, bias_;
  Activation activation_;
  bool streams_;
};

// Rows of weights, each with up to some vectors of columns.
struct WeightMatrix {
  Index offset, rows, row_pitch, columns, column_pitch;
};

class WeightReader {
 public:
  explicit WeightReader(const Tensor& kernel) : elements_(kernel) {}

  // The array, if it holds floats.
  const float* in_place() const { return elements_.floats(); }

  // Fills each row up to whole vectors with zeros.
  void read(const WeightMatrix& matrix, float* to, Index row_pitch) const;

  const void* address(Index offset) const { return elements_.address(offset); }

 private:
  Elements elements_;
};

// The kernel's gradient, or one slice's share of it (slices.h).
class WeightWriter {
 public:
  explicit WeightWriter(Elements elements, bool streams = false)
      : elements_(elements), streams_(streams) {}

  void write(const WeightMatrix& matrix, const float* from, Index row_pitch) const;

  bool reads() const { return !streams_; }
  const void* address(Index offset) const { return elements_.address(offset); }

 private:
  Elements elements_;
  bool streams_;
};

struct Arrays {
  VoxelReader input;
  WeightReader weights;
  VoxelWriter output;
};

struct GradientArrays {
  VoxelReader input, output_gradient;
  const Tensor& weight_gradient;
};

}  // namespace layerkit::conv
