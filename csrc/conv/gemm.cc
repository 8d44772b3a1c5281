// The GEMMs into scratch memory, compiled once for both methods. gemm.h describes the loop.
#include "conv/gemm.h"

#include "conv/gemm_pairs.h"

namespace layerkit::conv {
namespace {

template <int kVectors, bool kLanewise, typename Finish>
void multiply_best(const Gemm& gemm, const Finish& finish) {
#if defined(__AVX512F__)
  if constexpr (kVectors == 1 && !kLanewise) {
    if (gemm.pairs == Pairs::kOfSteps) return multiply_step_pairs(gemm, finish);
    if (gemm.pairs == Pairs::kOfRows) return multiply_row_pairs(gemm, finish);
  }
#endif
  multiply<kVectors, kLanewise>(gemm, finish);
}

template <bool kLanewise>
void multiply_panel(const Gemm& gemm, Index vectors, float* sums, bool add) {
  as_constant<1, kMostPanelVectors>(vectors, [&](auto width) {
    multiply_best<width, kLanewise>(
        gemm, [sums, add](Index row, Index v, Vec sum) LAYERKIT_INLINE_LAMBDA {
          float* at = sums + (row * decltype(width)() + v) * kLanes;
          store(at, add ? load(at) + sum : sum);
        });
  });
}

}  // namespace

void multiply_into(const Gemm& gemm, Index vectors, float* sums, bool add) {
  multiply_panel<false>(gemm, vectors, sums, add);
}

void multiply_lanewise_into(const Gemm& gemm, Index vectors, float* sums, bool add) {
  multiply_panel<true>(gemm, vectors, sums, add);
}

}  // namespace layerkit::conv
