// A panel of one vector on AVX-512, which is any layer of 16 channels.
//
// The plain GEMM (indirect.h) then loads an entry of A for every multiplication, and has too few
// sums to hide their latency. Where entries lie in pairs, one load broadcasts both into alternate
// lanes. It meets two shuffles of B, in a register tile of 8 by 2, and the sums are put back in
// order at the end.
#pragma once

#include "gemm/indirect.h"

#if defined(__AVX512F__)

namespace layerkit {

constexpr int kPairs = 8;
// The shuffles without a mask draw false warnings from GCC 12.
constexpr __mmask16 kAllLanes = 0xffff;

// The micro-kernel's operands. With Pairs::kOfSteps, one of its steps is two of the GEMM's.
template <Pairs kKind>
struct PairedOperands : IndirectOperands<kPairs, 1, false> {
  static constexpr int kSteps = kKind == Pairs::kOfSteps ? 2 : 1;

  LAYERKIT_INLINE PairedOperands(const Gemm& gemm, Index first_row)
      : IndirectOperands(gemm, first_row, kKind == Pairs::kOfRows ? 2 : 1, kUnroll * kSteps) {}

  LAYERKIT_INLINE Vec a(int pair, int step) const {
    double both;
    std::memcpy(&both, rows[pair] + steps[step * kSteps], sizeof both);
    return Vec(_mm512_set1_pd(both));
  }
  LAYERKIT_INLINE Vec b(int step, int half) const {
    const Vec first = IndirectOperands::b(step * kSteps, 0);
    if constexpr (kKind == Pairs::kOfSteps) {
      const Vec second = IndirectOperands::b(step * kSteps + 1, 0);
      return half == 0 ? _mm512_maskz_unpacklo_ps(kAllLanes, first, second)
                       : _mm512_maskz_unpackhi_ps(kAllLanes, first, second);
    } else {
      return half == 0 ? _mm512_maskz_moveldup_ps(kAllLanes, first)
                       : _mm512_maskz_movehdup_ps(kAllLanes, first);
    }
  }
  LAYERKIT_INLINE void advance(int count) { IndirectOperands::advance(count * kSteps); }
};

// For Pairs::kOfSteps. Even and odd steps are summed apart. finish(row, sum) takes each result.
template <typename Finish>
__attribute__((noinline)) void multiply_step_pairs(const Gemm gemm, const Finish finish) {
  for (Index first = 0; first < gemm.row_count; first += kPairs) {
    microkernel<kPairs, 2>(PairedOperands<Pairs::kOfSteps>(gemm, first), gemm.step_count / 2,
                           [&](const Vec(&tile)[kPairs][2]) LAYERKIT_INLINE_LAMBDA {
                             unrolled<kPairs>([&](auto row) LAYERKIT_INLINE_LAMBDA {
                               if (first + row >= gemm.row_count) return;
                               const Vec* sums = tile[row];
                               finish(first + row, _mm512_shuffle_ps(sums[0], sums[1], 0x88) +
                                                       _mm512_shuffle_ps(sums[0], sums[1], 0xdd));
                             });
                           });
  }
}

// For Pairs::kOfRows, with the same bits as the plain GEMM. It takes whole tiles only, and returns
// how many rows those have.
template <typename Finish>
__attribute__((noinline)) Index multiply_row_pairs(const Gemm gemm, const Finish finish) {
  Index first = 0;
  for (; first + 2 * kPairs <= gemm.row_count; first += 2 * kPairs) {
    microkernel<kPairs, 2>(
        PairedOperands<Pairs::kOfRows>(gemm, first), gemm.step_count,
        [&](const Vec(&tile)[kPairs][2]) LAYERKIT_INLINE_LAMBDA {
          unrolled<kPairs>([&](auto pair) LAYERKIT_INLINE_LAMBDA {
            const Vec* sums = tile[pair];
            finish(first + 2 * pair, _mm512_mask_moveldup_ps(sums[0], 0xaaaa, sums[1]));
            finish(first + 2 * pair + 1, _mm512_mask_movehdup_ps(sums[1], 0x5555, sums[0]));
          });
        });
  }
  return first;
}

}  // namespace layerkit

#endif
