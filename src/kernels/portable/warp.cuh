// A warp's share of the product: its sums, and the slices of the operands that it adds to them.
#pragma once

#include "kernels/memory.cuh"
#include "kernels/portable/instructions.cuh"

namespace fusemm::device::portable {

/// `Rows` by `Columns` sums in blocks of 16 by 8, arranged as mma.sync has them. It is the epilogue's Patch.
template <class V, int Rows, int Columns>
struct Sums {
  static constexpr int kRows = Rows / 8, kSpans = Columns / 8, kWidth = 2;
  static constexpr int kRowLanes = 0b00011, kColumnLanes = 0b11100;
  static constexpr int kCount = kRows * kSpans * kWidth;

  int first_row, first_column;  ///< The warp's, within the tile.
  V blocks[Rows / 16][kSpans][4] = {};

  DEVICE int row(int i) const { return first_row + lane_index() / 4 + 8 * i; }
  DEVICE int column(int j) const { return first_column + lane_index() % 4 * 2 + 8 * j; }
  DEVICE V sum(int i, int j, int w) const { return blocks[i / 2][j][i % 2 * 2 + w]; }
  DEVICE V& sum(int i, int j, int w) { return blocks[i / 2][j][i % 2 * 2 + w]; }
  DEVICE V& operator[](int n) { return blocks[n / 4 / kSpans][n / 4 % kSpans][n % 4]; }
};

/// a * b + c, where integers wrap.
template <class V>
DEVICE V multiply_add(V a, V b, V c) {
  if constexpr (kSame<V, int>) {
    return static_cast<int>(static_cast<uint32>(a) * b + c);
  } else {
    return fma(a, b, c);
  }
}

/// 32 bytes' depth of both operands, for the tensor cores.
template <class T, int Rows, int Columns>
class TensorSlice {
 public:
  using Total = Sums<typename T::Value, Rows, Columns>;
  static constexpr int kDepth = 256 / T::kBits;

  template <class StageA, class StageB>
  DEVICE TensorSlice(const Total& sums, const StageA& a, const StageB& b, int depth) {
    UNROLL
    for (int i = 0; i < Rows / 16; ++i) read</*RowsFirst=*/true>(a_[i], a, sums.first_row + 16 * i, depth);
    UNROLL
    for (int j = 0; j < Columns / 16; ++j) read</*RowsFirst=*/false>(b_[j], b, sums.first_column + 16 * j, depth);
  }

  DEVICE void add_to(Total& sums) const {
    UNROLL
    for (int j = 0; j < Columns / 8; ++j) {
      UNROLL
      for (int i = 0; i < Rows / 16; ++i) mma<T>(sums.blocks[i][j], a_[i], b_[j / 2] + j % 2 * 2);
    }
  }

 private:
  /// Reads 16 rows as four quarters of 8 rows by 16 bytes. A's quarters go down the rows first, B's along the depth.
  template <bool RowsFirst, class Stage>
  static DEVICE void read(uint32 (&to)[4], const Stage& stage, int row, int depth) {
    const auto row_of = [&](int quarter) { return row + (RowsFirst ? quarter % 2 : quarter / 2) * 8; };
    const auto depth_of = [&](int quarter) { return depth + (RowsFirst ? quarter / 2 : quarter % 2) * (kDepth / 2); };
    const int lane = lane_index();
    if constexpr (!Stage::kTransposed) {
      load_matrices<false>(to, &stage.template at<char>(row_of(lane / 8) + lane % 8, depth_of(lane / 8)));
    } else if constexpr (T::kBits == 16) {
      load_matrices<true>(to, &stage.template at<char>(row_of(lane / 8), depth_of(lane / 8) + lane % 8));
    } else {
      // ldmatrix transposes only 16-bit elements.
      constexpr int kInWord = 32 / T::kBits;
      UNROLL
      for (int quarter = 0; quarter < 4; ++quarter) {
        to[quarter] = 0;
        UNROLL
        for (int i = 0; i < kInWord; ++i) {
          const auto& element = stage.template at<Words<T::kBits / 8>>(row_of(quarter) + lane / 4,
                                                                       depth_of(quarter) + lane % 4 * kInWord + i);
          to[quarter] |= uint32{element.word[0]} << i * T::kBits;
        }
      }
    }
  }

  uint32 a_[Rows / 16][4];
  uint32 b_[Columns / 16][4];
};

/// 16 bytes' depth of both operands, for the types that tensor cores would round or do not have.
template <class T, int Rows, int Columns>
class ScalarSlice {
 public:
  using Value = typename T::Value;
  using Total = Sums<Value, Rows, Columns>;
  static constexpr int kDepth = 128 / T::kBits;

  template <class StageA, class StageB>
  DEVICE ScalarSlice(const Total& sums, const StageA& a, const StageB& b, int depth) {
    UNROLL
    for (int i = 0; i < Total::kRows; ++i) a_[i] = read(a, sums.row(i), depth);
    UNROLL
    for (int j = 0; j < 2 * Total::kSpans; ++j) b_[j] = read(b, sums.column(j / 2) + j % 2, depth);
  }

  DEVICE void add_to(Total& sums) const {
    UNROLL
    for (int k = 0; k < kDepth; ++k) {
      UNROLL
      for (int i = 0; i < Total::kRows; ++i) {
        UNROLL
        for (int j = 0; j < 2 * Total::kSpans; ++j) {
          Value& sum = sums.sum(i, j / 2, j % 2);
          sum = multiply_add(a_[i].at[k], b_[j].at[k], sum);
        }
      }
    }
  }

 private:
  struct alignas(16) Line {
    Value at[kDepth];
  };

  template <class Stage>
  static DEVICE Line read(const Stage& stage, int row, int depth) {
    if constexpr (Stage::kTransposed) {
      Line line;
      UNROLL
      for (int k = 0; k < kDepth; ++k) line.at[k] = stage.template at<Value>(row, depth + k);
      return line;
    } else {
      return stage.template at<Line>(row, depth);
    }
  }

  Line a_[Total::kRows];
  Line b_[2 * Total::kSpans];
};

}  // namespace fusemm::device::portable
