#include "conv/direct/depthwise.h"

namespace layerkit::conv::direct {
namespace {

constexpr int kLineTile = 8, kMostLineTaps = 7;

template <int kTaps, int kStride>
void slide(const Gemm gemm, Index pitch, Index length, const Matrix sums) {
  for (Index line = 0; line < gemm.row_count; line += length) {
    for (Index first = line; first < line + length; first += kLineTile) {
      const float* const corner = gemm.a + gemm.rows[first];
      Vec tile[kLineTile] = {};
      for (auto lines = gemm.queue->take(kLineTile); lines.first < lines.second; ++lines.first) {
        __builtin_prefetch(reinterpret_cast<const void*>(*lines.first), 0, 2);
      }
      for (Index step = 0; step < gemm.step_count; step += kTaps) {
        const float* next = corner + gemm.steps[step];
        Vec weights[kTaps];
        unrolled<kTaps>([&](auto tap) LAYERKIT_INLINE_LAMBDA {
          weights[tap] = load(gemm.b + (step + tap) * kLanes);
        });
        unrolled<(kLineTile - 1) * kStride + kTaps>([&](auto place) LAYERKIT_INLINE_LAMBDA {
          const Vec input = load(advance(next, pitch));
          unrolled<kTaps>([&](auto tap) LAYERKIT_INLINE_LAMBDA {
            constexpr int kStart = decltype(place)() - decltype(tap)();
            if constexpr (kStart >= 0 && kStart % kStride == 0 && kStart / kStride < kLineTile) {
              multiply_add<kLineTile>(tile[kStart / kStride], input, weights[tap]);
            }
          });
        });
      }
      // What lies past the line's end is overwritten by the next line.
      float* to = sums.row(first);
      unrolled<kLineTile>([&](auto n)
                              LAYERKIT_INLINE_LAMBDA { store(advance(to, sums.pitch), tile[n]); });
    }
  }
}

}  // namespace

bool slides(const ChannelLayout& layout, const Phase& phase) {
  const Axis& width = phase.axes[3];
  return layout.lanes == Lanes::kGroups && layout.channels.inputs == 1 && width.dilation == 1 &&
         width.taps % 2 == 1 && 1 < width.taps && width.taps <= kMostLineTaps &&
         width.stride <= 2 && width.outputs > kLineTile / 2 && phase.taps() > 0 &&
         phase.taps() <= PhaseTerms::kBlockTerms;
}

void multiply_lines(const Gemm& gemm, const InputLayout& input, Index length, Matrix sums) {
  const Axis& width = input.phase.axes[3];
  as_constant<1, kMostLineTaps / 2>(width.taps / 2, [&](auto half) {
    as_constant<1, 2>(width.stride, [&](auto stride) {
      slide<2 * decltype(half)() + 1, stride>(gemm, input.pitches[3], length, sums);
    });
  });
}

}  // namespace layerkit::conv::direct
