// The only code that reads or writes the caller's arrays. All else works on packed floats.
//
// So an element type other than float32 is converted here, an op before the convolution joins
// VoxelReader, and one after it joins the bias in VoxelWriter. Choose among such variants by a
// member, at run time: a template parameter would multiply the time to build.
//
// Offsets count elements. A `count` is how many lanes exist, and may exceed a vector's.
#pragma once

#include "simd.h"

namespace layerkit::conv {

// A volume that is read: the input, or in a kernel gradient also the output's gradient. Padding
// never passes through it. An `offset` leads from voxel to voxel, and a `channel` along one.
class VoxelReader {
 public:
  explicit VoxelReader(const Tensor& volume) : data_(volume.as()) {}

  // The same volume, counted from there.
  LAYERKIT_INLINE VoxelReader from_voxel(Index offset) const { return VoxelReader(data_ + offset); }
  LAYERKIT_INLINE VoxelReader from_channel(Index channel) const {
    return VoxelReader(data_ + channel);
  }

  // Lanes that do not exist are zero.
  LAYERKIT_INLINE Vec load(Index offset, Index channel, Index count) const {
    return layerkit::load(data_ + offset + channel, count);
  }
  LAYERKIT_INLINE Vec broadcast(Index offset, Index channel) const {
    return splat(data_[offset + channel]);
  }
  // Loads a whole vector, and moves on to another voxel.
  LAYERKIT_INLINE Vec load_and_advance(Index offset) {
    return layerkit::load(advance(data_, offset));
  }
  // Neighbouring voxels with all their channels.
  void copy_voxels(Index offset, Index elements, float* to) const {
    std::copy_n(data_ + offset, elements, to);
  }

  const void* address(Index offset) const { return data_ + offset; }

 private:
  explicit VoxelReader(const float* data) : data_(data) {}

  const float* data_;
};

// The output volume. It takes complete sums, and applies the epilogue: the bias.
class VoxelWriter {
 public:
  // One vector of channels, with the epilogue's operands in registers for many voxels.
  class Vector {
   public:
    LAYERKIT_INLINE Vector(float* data, Vec bias) : data_(data), bias_(bias) {}

    LAYERKIT_INLINE void store(Index offset, Vec sum, Index count = kLanes) const {
      layerkit::store(data_ + offset, sum + bias_, count);
    }

   private:
    float* data_;
    Vec bias_;
  };

  // `bias` is read in whole vectors, so it needs kLanes spare floats at its end.
  VoxelWriter(const Tensor& volume, const float* bias) : data_(volume.as()), bias_(bias) {}

  LAYERKIT_INLINE VoxelWriter from_voxel(Index offset) const { return {data_ + offset, bias_}; }
  LAYERKIT_INLINE VoxelWriter from_channel(Index channel) const {
    return {data_ + channel, bias_ + channel};
  }

  LAYERKIT_INLINE Vector vector(Index channel) const {
    return {data_ + channel, load(bias_ + channel)};
  }
  LAYERKIT_INLINE void store_one(Index offset, Index channel, float sum) const {
    data_[offset + channel] = sum + bias_[channel];
  }

  const void* address(Index offset) const { return data_ + offset; }

 private:
  VoxelWriter(float* data, const float* bias) : data_(data), bias_(bias) {}

  float* data_;
  const float* bias_;
};

// Up to a vector of weights, `pitch` apart.
struct WeightLanes {
  Index offset, pitch, count;
};

class WeightReader {
 public:
  explicit WeightReader(const Tensor& kernel) : data_(kernel.as()) {}

  LAYERKIT_INLINE Vec load(WeightLanes lanes) const {
    const float* first = data_ + lanes.offset;
    if (lanes.pitch == 1) return layerkit::load(first, lanes.count);
    Vec value{};
    if (lanes.count >= kLanes) {
      unrolled<kLanes>([&](auto lane) { value[lane()] = first[lane * lanes.pitch]; });
    } else {
      for (Index lane = 0; lane < lanes.count; ++lane) value[lane] = first[lane * lanes.pitch];
    }
    return value;
  }

  // `offset` may lie outside the array.
  LAYERKIT_INLINE void prefetch(Index offset) const { layerkit::prefetch(data_, offset); }
  const void* address(Index offset) const { return data_ + offset; }

 private:
  const float* data_;
};

// The kernel's gradient, or one slice's share of it (slices.h).
class WeightWriter {
 public:
  explicit WeightWriter(float* data) : data_(data) {}

  LAYERKIT_INLINE void store(WeightLanes lanes, Vec value) const {
    float* first = data_ + lanes.offset;
    if (lanes.pitch == 1) return layerkit::store(first, value, lanes.count);
    for (Index lane = 0; lane < std::min(lanes.count, kLanes); ++lane) {
      first[lane * lanes.pitch] = value[lane];
    }
  }

  // Adds those entries of an array of the same layout.
  void add(Index first, Index end, const float* share) const {
    for (Index at = first; at < end; ++at) data_[at] += share[at];
  }

  LAYERKIT_INLINE void prefetch(Index offset) const { layerkit::prefetch(data_, offset); }
  const void* address(Index offset) const { return data_ + offset; }

 private:
  float* data_;
};

struct Arrays {
  VoxelReader input;
  WeightReader weights;
  VoxelWriter output;
};

struct GradientArrays {
  VoxelReader input, output_gradient;
  WeightWriter weight_gradient;
};

}  // namespace layerkit::conv
