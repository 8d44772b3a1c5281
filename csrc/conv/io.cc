#include "conv/io.h"

#include "conv/expansion.h"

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

constexpr Index kNarrowVoxel = 4 * kLanes;

std::vector<float> padded(const Tensor* vector, Index size, float otherwise) {
  std::vector<float> result(size + kLanes, otherwise);
  for (Index at = 0; vector && at < size; at += kLanes) {
    store(&result[at], Elements(*vector).load(at, size - at));
  }
  return result;
}

}  // namespace

void VoxelReader::read(const VoxelGrid& grid, Range channels, const Packed& to) const {
  const Index lanes = channels.size(), width = round_up(lanes, kLanes);
  const bool is_dense = grid.column_pitch == lanes && to.column_pitch == lanes;
  if (is_dense && !expansion_ && !affine_ && activation_.is_identity()) {
    const Elements elements = elements_;
    for (Index row = 0; row < grid.rows; ++row) {
      for_each_vector(lanes * grid.columns, [&](Index lane, Index count) LAYERKIT_INLINE_LAMBDA {
        store(to.data + row * to.row_pitch + lane,
              elements.load(grid.offset + channels.first + row * grid.row_pitch + lane, count));
      });
    }
    return;
  }
  expansion_ ? expand(grid, channels, to) : read_voxels(grid, channels, to);
  for (Index row = 0; activation_.values_need_curve() && row < grid.rows; ++row) {
    float* const line = to.data + row * to.row_pitch;
    if (to.column_pitch <= width) {
      // Past the last voxel lie the zeros that it spilt, and then floats that are not this grid's.
      const Index size = (grid.columns - 1) * to.column_pitch + width,
                  whole = size / kLanes * kLanes;
      float last[kLanes];
      store(last, load(line + size - kLanes));
      activation_.apply_curve(line, whole);
      if (whole == size) continue;
      activation_.apply_curve(last, kLanes);
      store(line + size - kLanes, load(last));
    } else {
      for (Index column = 0; column < grid.columns; ++column) {
        activation_.apply_curve(line + column * to.column_pitch, width);
      }
    }
  }
}

const void* VoxelReader::expansion_address(Index offset) const {
  return expansion_->address(offset);
}

void VoxelReader::expand(const VoxelGrid& grid, Range channels, const Packed& to) const {
  expansion_->read(grid, channels, to);
  if (activation_.is_identity() || activation_.values_need_curve()) return;
  activation_.visit_values([&](const auto activation) {
    for (Index row = 0; row < grid.rows; ++row) {
      for (Index column = 0; column < grid.columns; ++column) {
        float* const voxel = to.data + row * to.row_pitch + column * to.column_pitch;
        for (Index at = 0; at < channels.size(); at += kLanes)
          store(voxel + at, activation(load(voxel + at)));
      }
    }
  });
}

// All but a curve. A narrow voxel's coefficients stay in registers. Its last vector comes first,
// so that the others overwrite what it spills into the next voxel.
void VoxelReader::read_voxels(const VoxelGrid& grid, Range channels, const Packed& to) const {
  const Elements elements = elements_;
  const Index lanes = channels.size(), first = grid.offset + channels.first, pitch = channels_;
  const float* affine =
      affine_ ? affine_ + grid.offset / sample_size_ * 3 * pitch + channels.first : nullptr;
  const float* const floats = elements.floats();
  const auto for_each_voxel = [&](const auto& body) LAYERKIT_INLINE_LAMBDA {
    for (Index row = 0; row < grid.rows; ++row) {
      Index from = first + row * grid.row_pitch;
      float* into = to.data + row * to.row_pitch;
      for (Index left = grid.columns; left > 0;
           --left, from += grid.column_pitch, into += to.column_pitch) {
        body(from, into);
      }
    }
  };
  activation_.visit_values([&](const auto activation) LAYERKIT_INLINE_LAMBDA {
    const auto mapped = [&](Index lane, Index count) LAYERKIT_INLINE_LAMBDA {
      const Vec centre = affine ? load(affine + lane, count) : Vec{};
      const Vec gain = affine ? load(affine + pitch + lane, count) : splat(1);
      const Vec shift = affine ? load(affine + 2 * pitch + lane, count) : Vec{};
      return [=](Vec x) LAYERKIT_INLINE_LAMBDA { return activation((x - centre) * gain + shift); };
    };
    const Index whole = floats ? lanes / kLanes * kLanes : 0;
    for (Index lane = (lanes - 1) / kLanes * kLanes; lane >= whole; lane -= kLanes) {
      const auto map = mapped(lane, lanes - lane);
      for_each_voxel([&](Index from, float* into) LAYERKIT_INLINE_LAMBDA {
        store(into + lane, map(elements.load(from + lane, lanes - lane)));
      });
    }
    // Wide voxels are read in the order of the memory, which the hardware foresees.
    const auto in_order = [&](const auto& map_of) LAYERKIT_INLINE_LAMBDA {
      for_each_voxel([&](Index from, float* into) LAYERKIT_INLINE_LAMBDA {
        for (Index lane = 0; lane < whole; lane += kLanes) {
          store(into + lane, map_of(lane)(load(floats + from + lane)));
        }
      });
    };
    if (whole > kNarrowVoxel && affine) {
      in_order([&](Index lane) LAYERKIT_INLINE_LAMBDA { return mapped(lane, kLanes); });
    } else if (whole > kNarrowVoxel) {
      in_order([&](Index) LAYERKIT_INLINE_LAMBDA { return activation; });
    } else {
      Index lane = 0;
      for (; lane + 2 * kLanes <= whole; lane += 2 * kLanes) {
        const auto low = mapped(lane, kLanes), high = mapped(lane + kLanes, kLanes);
        for_each_voxel([&](Index from, float* into) LAYERKIT_INLINE_LAMBDA {
          store(into + lane, low(load(floats + from + lane)));
          store(into + lane + kLanes, high(load(floats + from + lane + kLanes)));
        });
      }
      if (lane == whole) return;
      const auto map = mapped(lane, kLanes);
      for_each_voxel([&](Index from, float* into) LAYERKIT_INLINE_LAMBDA {
        store(into + lane, map(load(floats + from + lane)));
      });
    }
  });
}

VoxelWriter::VoxelWriter(const Tensor& volume, const Tensor* bias, const Tensor* scale,
                         const Tensor* residual, Activation activation)
    : elements_(volume),
      residual_(residual ? Elements(*residual) : Elements()),
      scale_(padded(scale, volume.shape.back(), 1)),
      bias_(padded(bias, volume.shape.back(), 0)),
      activation_(activation),
      // A line that two stores share would go to memory twice.
      streams_(is_worth_streaming(volume) && elements_.floats() &&
               volume.shape.back() % kLineFloats == 0) {}

template <typename Voxels>
LAYERKIT_INLINE void VoxelWriter::write_each(Range channels, const Voxels& voxels, float* all_sums,
                                             Index size) const {
  const Elements elements = elements_, residual = residual_;
  const float *scale = &scale_[channels.first], *bias = &bias_[channels.first];
  const Index lanes = channels.size();
  const bool streams = streams_ && (channels.first | channels.end) % kLineFloats == 0;
  // Calls body(a vector of sums, its lane, its place in the output).
  const auto for_each_sum = [&](const auto& body) LAYERKIT_INLINE_LAMBDA {
    voxels([&](Index voxel, float* sums) LAYERKIT_INLINE_LAMBDA {
      for (Index lane = 0, at = voxel + channels.first; lane < lanes; lane += kLanes, at += kLanes)
        body(sums + lane, lane, at);
    });
  };
  const auto scaled = [&](const float* sum, Index lane) LAYERKIT_INLINE_LAMBDA {
    return load(sum) * load(scale + lane) + load(bias + lane);
  };
  const auto complete = [&](const float* sum, Index lane, Index at) LAYERKIT_INLINE_LAMBDA {
    return residual ? scaled(sum, lane) + residual.load(at, lanes - lane) : scaled(sum, lane);
  };
  // The usual case has loops of its own, without a test of the type or the lanes.
  float* const floats = lanes % kLanes == 0 ? elements.floats() : nullptr;
  const auto store_each = [&](const auto& value) LAYERKIT_INLINE_LAMBDA {
    if (streams) {
      for_each_sum([&](float* sum, Index lane, Index at) LAYERKIT_INLINE_LAMBDA {
        stream_to(floats + at, value(sum, lane, at), kLanes);
      });
    } else {
      for_each_sum([&](float* sum, Index lane, Index at)
                       LAYERKIT_INLINE_LAMBDA { store(floats + at, value(sum, lane, at)); });
    }
  };
  if (activation_.values_need_curve()) {
    for_each_sum([&](float* sum, Index lane, Index at)
                     LAYERKIT_INLINE_LAMBDA { store(sum, complete(sum, lane, at)); });
    activation_.apply_curve(all_sums, size);
    if (floats) return store_each([](const float* sum, Index, Index) { return load(sum); });
    return for_each_sum([&](float* sum, Index lane, Index at) LAYERKIT_INLINE_LAMBDA {
      elements.store(at, load(sum), lanes - lane);
    });
  }
  activation_.visit_values([&](const auto activation) LAYERKIT_INLINE_LAMBDA {
    if (!floats) {
      return for_each_sum([&](float* sum, Index lane, Index at) LAYERKIT_INLINE_LAMBDA {
        elements.store(at, activation(complete(sum, lane, at)), lanes - lane);
      });
    }
    const float* const addend = residual.floats();
    store_each([&](const float* sum, Index lane, Index at) LAYERKIT_INLINE_LAMBDA {
      return activation(addend ? scaled(sum, lane) + load(addend + at) : scaled(sum, lane));
    });
  });
}

void VoxelWriter::write(const VoxelGrid& given, Range channels, const Packed& sums) const {
  const auto voxels = [&, grid = given, data = sums.data, row_pitch = sums.row_pitch,
                       pitch = sums.column_pitch](const auto& body) LAYERKIT_INLINE_LAMBDA {
    for (Index row = 0; row < grid.rows; ++row) {
      for (Index column = 0; column < grid.columns; ++column) {
        body(grid.offset + row * grid.row_pitch + column * grid.column_pitch,
             data + row * row_pitch + column * pitch);
      }
    }
  };
  write_each(channels, voxels, sums.data, given.rows * sums.row_pitch);
}

void VoxelWriter::write(const Index* offsets, Index count, Range channels, float* sums,
                        Index pitch) const {
  const auto voxels = [&](const auto& body) LAYERKIT_INLINE_LAMBDA {
    for (Index index = 0; index < count; ++index) body(offsets[index], sums + index * pitch);
  };
  write_each(channels, voxels, sums, count * pitch);
}

void WeightReader::read(const WeightMatrix& given, float* to, Index row_pitch) const {
  const WeightMatrix m = given;
  const Elements elements = elements_;
  // Each way, the next columns are fetched meanwhile: they are the next panel's.
  if (m.column_pitch == 1) {
    for (Index row = 0; row < m.rows; ++row, to += row_pitch) {
      for_each_vector(m.columns, [&](Index lane, Index count) LAYERKIT_INLINE_LAMBDA {
        const Index at = m.offset + row * m.row_pitch + lane;
        if (lane % kLineFloats == 0) __builtin_prefetch(elements.address(at + m.columns), 0, 2);
        store(to + lane, elements.load(at, count));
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
      for (Index n = 0; row % kLineFloats == 0 && n < kLanes; ++n) {
        __builtin_prefetch(elements.address(first + (n + m.columns) * m.column_pitch), 0, 2);
      }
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
