// A panel of one vector on AVX-512, which is any layer of 16 channels.
//
// The plain loop (multiply.h) then loads an entry of `a` for every multiplication, and has too few
// sums to hide their latency. Where entries lie in pairs, one load broadcasts both into alternate
// lanes. It meets two shuffles of `b`, and the sums are put back in order at the end.
#pragma once

#include "conv/multiply.h"

#if defined(__AVX512F__)

namespace layerkit::conv {

constexpr int kPairs = 8;
// The shuffles without a mask draw false warnings from GCC 12.
constexpr __mmask16 kAllLanes = 0xffff;

// The sums of kPairs pairs, whose rows are `row_stride` apart in the table. columns(b) gives the
// two shuffles for the next `kSteps` steps.
template <int kSteps, typename Columns>
LAYERKIT_INLINE void sum_pairs(const Product& product, const Index* rows, Index row_stride,
                               const Columns& columns, Vec (&sums)[kPairs][2]) {
  for (Index tile = 0; product.lookahead && tile < row_stride; ++tile)
    product.lookahead->fetch_some();
  const float* a[kPairs];
  unrolled<kPairs>([&](auto pair) LAYERKIT_INLINE_LAMBDA {
    a[pair] = product.a + rows[pair * row_stride];
    asm("" : "+r"(a[pair]));
    sums[pair][0] = sums[pair][1] = Vec{};
  });
  const float* b = product.b;
  const Index* const end = product.steps + product.step_count;
#pragma GCC unroll 2
  for (const Index* step = product.steps; step != end; step += kSteps, b += kSteps * kLanes) {
    const Index offset = *step;
    const std::pair<Vec, Vec> shuffles = columns(b);
    unrolled<kPairs>([&](auto pair) LAYERKIT_INLINE_LAMBDA {
      double both;
      std::memcpy(&both, a[pair] + offset, sizeof both);
      const Vec value = Vec(_mm512_set1_pd(both));
      sums[pair][0] += value * shuffles.first;
      sums[pair][1] += value * shuffles.second;
    });
  }
}

// For Pairs::kOfSteps. Even and odd steps are summed apart.
template <typename Finish>
__attribute__((noinline)) void multiply_step_pairs(const Product product, const Finish finish) {
  const auto interleaved = [](const float* b) LAYERKIT_INLINE_LAMBDA {
    const Vec even = load(b), odd = load(b + kLanes);
    return std::pair<Vec, Vec>{_mm512_maskz_unpacklo_ps(kAllLanes, even, odd),
                               _mm512_maskz_unpackhi_ps(kAllLanes, even, odd)};
  };
  for (Index first = 0; first < product.row_count; first += kPairs) {
    Vec sums[kPairs][2];
    sum_pairs<2>(product, product.rows + first, 1, interleaved, sums);
    unrolled<kPairs>([&](auto row) LAYERKIT_INLINE_LAMBDA {
      const Vec low = sums[row][0], high = sums[row][1];
      finish(first + row, 0,
             _mm512_shuffle_ps(low, high, 0x88) + _mm512_shuffle_ps(low, high, 0xdd));
    });
  }
}

// For Pairs::kOfRows, with the same bits as the plain loop.
template <typename Finish>
__attribute__((noinline)) void multiply_row_pairs(Product product, const Finish finish) {
  const auto doubled = [](const float* b) LAYERKIT_INLINE_LAMBDA {
    return std::pair<Vec, Vec>{_mm512_maskz_moveldup_ps(kAllLanes, load(b)),
                               _mm512_maskz_movehdup_ps(kAllLanes, load(b))};
  };
  Index first = 0;
  for (; first + 2 * kPairs <= product.row_count; first += 2 * kPairs) {
    Vec sums[kPairs][2];
    sum_pairs<1>(product, product.rows + first, 2, doubled, sums);
    unrolled<kPairs>([&](auto pair) LAYERKIT_INLINE_LAMBDA {
      const Vec even = sums[pair][0], odd = sums[pair][1];
      finish(first + 2 * pair, 0, _mm512_mask_moveldup_ps(even, 0xaaaa, odd));
      finish(first + 2 * pair + 1, 0, _mm512_mask_movehdup_ps(odd, 0x5555, even));
    });
  }
  product.rows += first;
  product.row_count -= first;
  multiply<1, false>(product, [=](Index row, Index, Vec sum) { finish(first + row, 0, sum); });
}

}  // namespace layerkit::conv

#endif
