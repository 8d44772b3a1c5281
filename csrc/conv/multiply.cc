// The products that every algorithm shares, compiled once. multiply.h describes the loop.
#include "conv/multiply.h"

#include "conv/multiply_pairs.h"

namespace layerkit::conv {
namespace {

template <int kVectors, bool kLanewise, typename Finish>
void multiply_best(const Product& product, const Finish& finish) {
#if defined(__AVX512F__)
  if constexpr (kVectors == 1 && !kLanewise) {
    if (product.pairs == Pairs::kOfSteps) return multiply_step_pairs(product, finish);
    if (product.pairs == Pairs::kOfRows) return multiply_row_pairs(product, finish);
  }
#endif
  multiply<kVectors, kLanewise>(product, finish);
}

template <bool kLanewise>
void multiply_panel(const Product& product, Index vectors, float* sums, bool add) {
  as_constant<1, kMostPanelVectors>(vectors, [&](auto width) {
    const auto at = [sums](Index row, Index v) {
      return sums + (row * decltype(width)() + v) * kLanes;
    };
    if (add) {
      multiply_best<width, kLanewise>(product, [at](Index row, Index v, Vec sum) {
        store(at(row, v), load(at(row, v)) + sum);
      });
    } else {
      multiply_best<width, kLanewise>(
          product, [at](Index row, Index v, Vec sum) { store(at(row, v), sum); });
    }
  });
}

}  // namespace

void multiply_into(const Product& product, Index vectors, float* sums, bool add) {
  multiply_panel<false>(product, vectors, sums, add);
}

void multiply_lanewise_into(const Product& product, Index vectors, float* sums, bool add) {
  multiply_panel<true>(product, vectors, sums, add);
}

}  // namespace layerkit::conv
