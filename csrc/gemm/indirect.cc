// The indirect GEMMs, compiled once for both methods of convolution.
#include "gemm/indirect.h"

#include "gemm/pairs.h"

namespace layerkit {
namespace {

template <bool kLanewise>
struct IndirectSource : Gemm {
  template <int kRows, int kVectors>
  LAYERKIT_INLINE auto operands(Index first_row, const Matrix&) const {
    return IndirectOperands<kRows, kVectors, kLanewise>(*this, first_row);
  }
};

template <bool kLanewise>
void multiply_indirect(const Gemm& gemm, Index vectors, Matrix sums, bool add) {
  as_constant<1, kMostPanelVectors>(vectors, [&](auto width) {
    multiply_panel<register_rows(width), width>(IndirectSource<kLanewise>{gemm}, gemm.row_count,
                                                add ? sums : Matrix{}, sums);
  });
}

}  // namespace

void multiply_into(const Gemm& gemm, Index vectors, Matrix sums, bool add) {
#if defined(__AVX512F__)
  if (vectors == 1 && gemm.pairs != Pairs::kNone) {
    const auto finish = [sums, add](Index row, Vec sum) LAYERKIT_INLINE_LAMBDA {
      store(sums.row(row), add ? load(sums.row(row)) + sum : sum);
    };
    if (gemm.pairs == Pairs::kOfSteps) return multiply_step_pairs(gemm, finish);
    const Index done = multiply_row_pairs(gemm, finish);
    Gemm rest = gemm;
    rest.rows += done, rest.row_count -= done;
    return multiply_indirect<false>(rest, 1, sums.from(done), add);
  }
#endif
  multiply_indirect<false>(gemm, vectors, sums, add);
}

void multiply_lanewise_into(const Gemm& gemm, Index vectors, Matrix sums, bool add) {
  multiply_indirect<true>(gemm, vectors, sums, add);
}

}  // namespace layerkit
