#include "conv/io.h"

namespace layerkit::conv {
namespace {

// Calls body(first lane, count of lanes) for each vector of so many. Only the last one's count is
// not a constant.
template <typename Body>
LAYERKIT_INLINE void for_each_vector(Index lanes, const Body& body) {
  Index first = 0;
  for (; first + kLanes <= lanes; first += kLanes) body(first, kLanes);
  if (first < lanes) body(first, lanes - first);
}

std::vector<float> padded(const Tensor* vector, Index size, float otherwise) {
  std::vector<float> result(size + kLanes, otherwise);
  for (Index at = 0; vector && at < size; at += kLanes) {
    store(&result[at], Elements(*vector).load(at, size - at));
  }
  return result;
}

}  // namespace

// One vector of channels at a time, with its coefficients in registers. The last comes first, so
// that the others overwrite what it spills into the next voxel.
void VoxelReader::read(const VoxelGrid& given, Range channels, const Packed to) const {
  const VoxelGrid grid = given;
  const Elements elements = elements_;
  const Index lanes = channels.size(), first = grid.offset + channels.first;
  if (!affine_ && activation_.is_identity() && grid.column_pitch == lanes &&
      to.column_pitch == lanes) {
    for (Index row = 0; row < grid.rows; ++row) {
      for_each_vector(lanes * grid.columns, [&](Index lane, Index count) LAYERKIT_INLINE_LAMBDA {
        store(to.data + row * to.row_pitch + lane,
              elements.load(first + row * grid.row_pitch + lane, count));
      });
    }
    return;
  }
  const float* affine =
      affine_ ? affine_ + grid.offset / sample_size_ * 3 * channels_ + channels.first : nullptr;
  activation_.visit([&](const auto activation) LAYERKIT_INLINE_LAMBDA {
    for (Index lane = (lanes - 1) / kLanes * kLanes; lane >= 0; lane -= kLanes) {
      const Index count = lanes - lane;
      const Vec centre = affine ? load(affine + lane, count) : Vec{};
      const Vec gain = affine ? load(affine + channels_ + lane, count) : splat(1);
      const Vec shift = affine ? load(affine + 2 * channels_ + lane, count) : Vec{};
      const auto read_each = [&](const auto& entry) LAYERKIT_INLINE_LAMBDA {
        for (Index row = 0; row < grid.rows; ++row) {
          Index from = first + row * grid.row_pitch + lane;
          float* into = to.data + row * to.row_pitch + lane;
          for (Index left = grid.columns; left > 0;
               --left, from += grid.column_pitch, into += to.column_pitch) {
            store(into, activation((entry(from) - centre) * gain + shift));
          }
        }
      };
      if (const float* floats = elements.floats(); floats && count >= kLanes) {
        read_each([=](Index at) LAYERKIT_INLINE_LAMBDA { return load(floats + at); });
      } else {
        read_each([=](Index at) LAYERKIT_INLINE_LAMBDA { return elements.load(at, count); });
      }
    }
  });
}

VoxelWriter::VoxelWriter(const Tensor& volume, const Tensor& bias, const Tensor* scale,
                         const Tensor* residual, Activation activation)
    : elements_(volume),
      residual_(residual ? Elements(*residual) : Elements()),
      scale_(padded(scale, bias.size(), 1)),
      bias_(padded(&bias, bias.size(), 0)),
      activation_(activation),
      // A line that two stores share would go to memory twice.
      streams_(is_worth_streaming(volume) && elements_.floats() && bias.size() % kLineFloats == 0) {
}

template <typename Voxels>
LAYERKIT_INLINE void VoxelWriter::write_each(Range channels, const Voxels& voxels) const {
  const Elements elements = elements_, residual = residual_;
  const float *scale = &scale_[channels.first], *bias = &bias_[channels.first];
  const Index lanes = channels.size();
  const bool streams = streams_ && (channels.first | channels.end) % kLineFloats == 0;
  activation_.visit([&](const auto activation) LAYERKIT_INLINE_LAMBDA {
    // The usual case has a loop of its own, without a test of the type or the lanes.
    if (float* const floats = elements.floats(); floats && lanes % kLanes == 0) {
      const float* const addend = residual.floats();
      return voxels([&](Index voxel, const float* sums) LAYERKIT_INLINE_LAMBDA {
        for (Index lane = 0, at = voxel + channels.first; lane < lanes;
             lane += kLanes, at += kLanes) {
          Vec y = load(sums + lane) * load(scale + lane) + load(bias + lane);
          y = activation(addend ? y + load(addend + at) : y);
          streams ? stream_to(floats + at, y, kLanes) : store(floats + at, y);
        }
      });
    }
    voxels([&](Index voxel, const float* sums) LAYERKIT_INLINE_LAMBDA {
      for (Index lane = 0, at = voxel + channels.first; lane < lanes;
           lane += kLanes, at += kLanes) {
        const Vec y = load(sums + lane) * load(scale + lane) + load(bias + lane);
        elements.store(at, activation(residual ? y + residual.load(at, lanes - lane) : y),
                       lanes - lane);
      }
    });
  });
}

void VoxelWriter::write(const VoxelGrid& given, Range channels, const Packed sums) const {
  write_each(channels, [&, grid = given](const auto& body) LAYERKIT_INLINE_LAMBDA {
    for (Index row = 0; row < grid.rows; ++row) {
      for (Index column = 0; column < grid.columns; ++column) {
        body(grid.offset + row * grid.row_pitch + column * grid.column_pitch,
             sums.data + row * sums.row_pitch + column * sums.column_pitch);
      }
    }
  });
}

void VoxelWriter::write(const Index* offsets, Index count, Range channels, const float* sums,
                        Index pitch) const {
  write_each(channels, [&](const auto& body) LAYERKIT_INLINE_LAMBDA {
    for (Index index = 0; index < count; ++index) body(offsets[index], sums + index * pitch);
  });
}

void WeightReader::read(const WeightMatrix& given, float* to, Index row_pitch) const {
  const WeightMatrix m = given;
  const Elements elements = elements_;
  if (m.column_pitch == 1) {
    for (Index row = 0; row < m.rows; ++row, to += row_pitch) {
      for_each_vector(m.columns, [&](Index lane, Index count) LAYERKIT_INLINE_LAMBDA {
        store(to + lane, elements.load(m.offset + row * m.row_pitch + lane, count));
      });
    }
    return;
  }
  // Squares are transposed in registers. Rows that are not neighbours go one at a time.
  const Index step = m.row_pitch == 1 ? kLanes : 1;
  for (Index column = 0; column < m.columns; column += kLanes) {
    for (Index row = 0; row < m.rows; row += step) {
      const Index rows = std::min(step, m.rows - row), columns = m.columns - column;
      const Index first = m.offset + row * m.row_pitch + column * m.column_pitch;
      std::array<Vec, kLanes> square;
      if (const float* floats = elements.floats(); floats && rows == kLanes && columns >= kLanes) {
        unrolled<kLanes>([&](auto n) { square[n] = load(floats + first + n * m.column_pitch); });
      } else {
        for (Index n = 0; n < kLanes; ++n) {
          square[n] = n < columns ? elements.load(first + n * m.column_pitch, rows) : Vec{};
        }
      }
      square = transposed(square);
      unrolled<kLanes>([&](auto n) {
        if (n < rows) store(to + (row + n) * row_pitch + column, square[n]);
      });
    }
  }
}

void WeightWriter::write(const WeightMatrix& given, const float* from, Index row_pitch) const {
  const WeightMatrix m = given;
  const Elements elements = elements_;
  const bool streams = streams_ && (m.offset | m.row_pitch | m.columns) % kLineFloats == 0;
  for (Index row = 0; row < m.rows; ++row, from += row_pitch) {
    const Index at = m.offset + row * m.row_pitch;
    if (m.column_pitch == 1) {
      for_each_vector(m.columns, [&](Index lane, Index count) LAYERKIT_INLINE_LAMBDA {
        const Vec value = load(from + lane);
        streams ? elements.stream(at + lane, value, count)
                : elements.store(at + lane, value, count);
      });
    } else {
      for (Index column = 0; column < m.columns; ++column) {
        elements.store(at + column * m.column_pitch, splat(from[column]), 1);
      }
    }
  }
}

}  // namespace layerkit::conv
