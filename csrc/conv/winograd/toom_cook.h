// The matrices of Winograd's minimal filtering (Lavin and Gray 2016), derived at compile time.
//
// Along one axis, n inputs d and r taps g give n - r + 1 outputs with n multiplications:
//
//   y = Aᵀ ((G g) ⊙ (Bᵀ d))
//
// A and G evaluate polynomials at n points, the last at infinity. B holds Lagrange's numerators.
#pragma once

#include <array>

#include "simd.h"

namespace layerkit::conv::winograd {

// Every set has the point 1 in this place, for the sake of `reads_differences`.
constexpr int kPointOne = 1;

// Of six points that include 1, these round least: a third as much as the textbook's 0, ±1, ±2.
constexpr double finite_point(int points, int index) {
  constexpr double kOfSix[] = {0, 1, -1, 0.5, -2}, kOfFewer[] = {0, 1, -1, 0.5};
  constexpr double kOfEight[] = {0, 1, -1, 2, -2, 0.5, -0.5};
  return points == 8 ? kOfEight[index] : points == 6 ? kOfSix[index] : kOfFewer[index];
}

// A: the powers of each point.
template <int kPoints, int kLength>
struct Powers {
  static constexpr int kRows = kPoints, kColumns = kLength;
  static constexpr double at(int point, int power) {
    if (point == kPoints - 1) return power == kLength - 1;
    double value = 1;
    while (power-- > 0) value *= finite_point(kPoints, point);
    return value;
  }
};

// G: the powers, over Lagrange's denominators.
template <int kPoints, int kTaps>
struct ScaledPowers : Powers<kPoints, kTaps> {
  static constexpr double at(int point, int power) {
    double value = Powers<kPoints, kTaps>::at(point, power);
    for (int other = 0; other < kPoints - 1 && point < kPoints - 1; ++other) {
      if (other != point) value /= finite_point(kPoints, point) - finite_point(kPoints, other);
    }
    return value;
  }
};

// Bᵀ: the coefficients of the product of (x - p) over the other finite points p.
template <int kPoints>
struct Numerators {
  static constexpr int kRows = kPoints, kColumns = kPoints;
  static constexpr double at(int point, int power) {
    std::array<double, kPoints> product{1};
    for (int other = 0; other < kPoints - 1; ++other) {
      if (other == point) continue;
      for (int k = kPoints - 1; k >= 0; --k) {
        product[k] = (k > 0 ? product[k - 1] : 0) - finite_point(kPoints, other) * product[k];
      }
    }
    return product[power];
  }
};

template <typename Matrix>
struct Transposed {
  static constexpr int kRows = Matrix::kColumns, kColumns = Matrix::kRows;
  static constexpr double at(int row, int column) { return Matrix::at(column, row); }
};

// The same map, of the differences between neighbouring values. Only for rows that sum to zero.
template <typename Matrix>
struct OfDifferences {
  static constexpr int kRows = Matrix::kRows, kColumns = Matrix::kColumns - 1;
  static constexpr double at(int row, int column) {
    double sum = 0;
    for (int k = 0; k <= column; ++k) sum -= Matrix::at(row, k);
    return sum;
  }
};

// Every numerator but that of the point 1 has the factor x - 1. Computed from differences, those
// rows are exactly zero for a constant input, and the powers of 1 then give all outputs the same
// bits. So a flat background stays flat, and a max pool after it keeps its ties. With four points
// or fewer, each such row is one difference already.
template <typename Matrix>
constexpr bool reads_differences(int row) {
  return std::is_same_v<Matrix, Numerators<Matrix::kRows>> && Matrix::kRows > 4 && row != kPointOne;
}

// The term that a row's sum starts from: one that needs no multiplication, if there is one.
template <typename Matrix>
constexpr int first_term(int row) {
  int first = 0;
  for (int column = 0; column < Matrix::kColumns; ++column) {
    if (Matrix::at(row, column) == 1) return column;
    if (Matrix::at(row, column) != 0) first = column;
  }
  return first;
}

template <typename Matrix, int kRow>
LAYERKIT_INLINE Vec weighted_sum(const Vec* values) {
  constexpr int kFirst = first_term<Matrix>(kRow);
  constexpr float kFirstFactor = Matrix::at(kRow, kFirst);
  Vec sum = values[kFirst] * kFirstFactor;
  unrolled<Matrix::kColumns>([&](auto column) LAYERKIT_INLINE_LAMBDA {
    constexpr float kFactor = Matrix::at(kRow, column);
    if constexpr (kFactor != 0 && column != kFirst) sum += values[column] * kFactor;
  });
  return sum;
}

template <typename Matrix, int kRow>
LAYERKIT_INLINE Vec row_times(const Vec* values) {
  if constexpr (reads_differences<Matrix>(kRow)) {
    // The compiler computes these once for all rows.
    Vec differences[Matrix::kColumns - 1];
    unrolled<Matrix::kColumns - 1>(
        [&](auto k) LAYERKIT_INLINE_LAMBDA { differences[k] = values[k + 1] - values[k]; });
    return weighted_sum<OfDifferences<Matrix>, kRow>(differences);
  } else {
    return weighted_sum<Matrix, kRow>(values);
  }
}

// Computes Down · tile · Acrossᵀ. get(row, column) reads the tile, and put(row, column, value)
// takes the result. The first goes row by row, and the second column by column.
template <typename Down, typename Across, typename Get, typename Put>
LAYERKIT_INLINE void transform_tile(const Get& get, const Put& put) {
  Vec halfway[Across::kRows][Down::kColumns];
  unrolled<Down::kColumns>([&](auto row) LAYERKIT_INLINE_LAMBDA {
    Vec values[Across::kColumns];
    unrolled<Across::kColumns>([&](auto k) LAYERKIT_INLINE_LAMBDA { values[k] = get(row, k); });
    unrolled<Across::kRows>([&](auto column) LAYERKIT_INLINE_LAMBDA {
      halfway[column][row] = row_times<Across, column>(values);
    });
  });
  unrolled<Across::kRows>([&](auto column) LAYERKIT_INLINE_LAMBDA {
    unrolled<Down::kRows>([&](auto row) LAYERKIT_INLINE_LAMBDA {
      put(row, column, row_times<Down, row>(halfway[column]));
    });
  });
}

}  // namespace layerkit::conv::winograd
