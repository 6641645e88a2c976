// A warp's share of the matmul: its accumulators, and the slices of the operands that it adds to them.
#pragma once

#include "kernels/common/memory.cuh"
#include "kernels/common/mma_sync.cuh"

namespace fusemm::device::portable {

/// `Rows` by `Columns` accumulators in blocks of 16 by 8, arranged as mma.sync has them. It is the epilogue's Patch.
/// Where rows or columns are interleaved, mma.sync takes the even ones of each 16 as its first 8, then the odd ones.
template <class V, int Rows, int Columns, bool RowsInterleaved = false, bool ColumnsInterleaved = false>
struct Accumulators {
  static constexpr int kRows = Rows / 8, kSpans = Columns / 8, kWidth = 2;
  static constexpr int kRowLanes = 0b00011, kColumnLanes = 0b11100;
  static constexpr int kCount = kRows * kSpans * kWidth;

  int first_row, first_column;  ///< The warp's, within the tile.
  V blocks[Rows / 16][kSpans][4] = {};

  DEVICE int row(int i) const { return first_row + position<RowsInterleaved>(lane_index() / 4, i); }
  DEVICE int column(int j) const { return first_column + 2 * position<ColumnsInterleaved, 4>(lane_index() % 4, j); }

  DEVICE V accumulator(int i, int j, int w) const {
    return ColumnsInterleaved ? blocks[i / 2][j / 2 * 2 + w][i % 2 * 2 + j % 2] : blocks[i / 2][j][i % 2 * 2 + w];
  }

  DEVICE V& operator[](int n) { return blocks[n / 4 / kSpans][n / 4 % kSpans][n % 4]; }

  /// Of a lane's n-th item, where `Lanes` lanes share the items.
  template <bool Interleaved, int Lanes = 8>
  static DEVICE int position(int lane, int n) {
    return Interleaved ? n / 2 * 2 * Lanes + 2 * lane + n % 2 : n * Lanes + lane;
  }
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

/// Reads 16 rows by 32 bytes of a stage as mma.sync takes them: four quarters of 8 rows by 16 bytes, a word of each to
/// a lane. A's quarters go down the rows first, B's along K.
template <class Stage, bool RowsFirst>
class FragmentReader {
 public:
  static constexpr bool kInterleaved = Stage::kTransposed && Stage::kElementBytes == 1;

  DEVICE FragmentReader(int row, int k) : origin_(opaque(Stage::offset(row, k) + lane_offset())) {}

  DEVICE void read(uint32 (&to)[4], const Stage& stage, int row, int k) const {
    const char* line = &stage.template at<char>(origin_, row, k);
    if constexpr (!Stage::kTransposed || Stage::kElementBytes == 2) {
      load_matrices<Stage::kTransposed>(to, line);
    } else if constexpr (kInterleaved) {
      // ldmatrix transposes pairs of bytes, so a word has two rows at two values of k, and two words make two quarters.
      uint32 pairs[4];
      load_matrices<true>(pairs, line);
      const uint32 even_bytes = lane_index() % 4 < 2 ? 0x6420 : 0x2064;
      UNROLL
      for (int quarter = 0; quarter < 4; ++quarter) {
        const uint32* words = pairs + 2 * k_half(quarter);
        to[quarter] = __byte_perm(words[0], words[1], even_bytes + 0x1111 * row_half(quarter));
      }
    } else {
      UNROLL
      for (int quarter = 0; quarter < 4; ++quarter) {
        to[quarter] = *reinterpret_cast<const uint32*>(line + quarter_offset(quarter));
      }
    }
  }

 private:
  static DEVICE int row_half(int quarter) { return RowsFirst ? quarter % 2 : quarter / 2; }
  static DEVICE int k_half(int quarter) { return RowsFirst ? quarter / 2 : quarter % 2; }

  static DEVICE int quarter_offset(int quarter) {
    return Stage::offset(row_half(quarter) * 8, k_half(quarter) * Stage::kChunk);
  }

  static DEVICE int lane_offset() {
    const int lane = lane_index();
    if constexpr (!Stage::kTransposed || Stage::kElementBytes == 2) {
      return quarter_offset(lane / 8) + lane % 8 * Stage::kPitch;
    } else if constexpr (kInterleaved) {
      // Half of the lanes get their two words in the other order, which spreads the banks.
      return Stage::offset(0, lane / 16 * 16 + lane % 8 / 2 * 4 + (lane / 8 + lane / 4) % 2 * 2 + lane % 2);
    } else {
      return Stage::offset(lane / 4, lane % 4);
    }
  }

  int origin_;
};

/// Multiplies on the tensor cores, 32 bytes of K at a time.
template <class StageA, class StageB, int Rows, int Columns>
class TensorWarp {
  using T = typename StageA::Format;
  using ReaderA = FragmentReader<StageA, /*RowsFirst=*/true>;
  using ReaderB = FragmentReader<StageB, /*RowsFirst=*/false>;

 public:
  static constexpr int kSliceK = 2 * StageA::kChunk;

  struct Slice {
    uint32 a[Rows / 16][4], b[Columns / 16][4];
  };

  Accumulators<typename T::Value, Rows, Columns, ReaderA::kInterleaved, ReaderB::kInterleaved> acc;

  /// From the corner of its share of a step.
  DEVICE TensorWarp(int row, int column, int k) : acc{row, column}, a_(row, k), b_(column, k) {}

  DEVICE Slice read(const StageA& a, const StageB& b, int index) const {
    Slice slice;
    UNROLL
    for (int i = 0; i < Rows / 16; ++i) a_.read(slice.a[i], a, 16 * i, index * kSliceK);
    UNROLL
    for (int j = 0; j < Columns / 16; ++j) b_.read(slice.b[j], b, 16 * j, index * kSliceK);
    return slice;
  }

  DEVICE void add(const Slice& slice) {
    UNROLL
    for (int j = 0; j < Columns / 8; ++j) {
      UNROLL
      for (int i = 0; i < Rows / 16; ++i) mma<T>(acc.blocks[i][j], slice.a[i], slice.b[j / 2] + j % 2 * 2);
    }
  }

 private:
  ReaderA a_;
  ReaderB b_;
};

/// Multiplies the types that tensor cores would round or do not have, 16 bytes of K at a time.
template <class StageA, class StageB, int Rows, int Columns>
class ScalarWarp {
  using Value = typename StageA::Format::Value;

 public:
  static constexpr int kSliceK = StageA::kChunk;

  struct alignas(16) Line {
    Value at[kSliceK];
  };
  struct Slice {
    Line a[Rows / 8], b[Columns / 4];
  };

  Accumulators<Value, Rows, Columns> acc;

  DEVICE ScalarWarp(int row, int column, int k)
      : acc{row, column},
        a_origin_(opaque(StageA::offset(acc.row(0), k))),
        b_origin_(opaque(StageB::offset(acc.column(0), k))) {}

  DEVICE Slice read(const StageA& a, const StageB& b, int index) const {
    Slice slice;
    UNROLL
    for (int i = 0; i < Rows / 8; ++i) slice.a[i] = line(a, a_origin_, 8 * i, index * kSliceK);
    UNROLL
    for (int j = 0; j < Columns / 4; ++j) slice.b[j] = line(b, b_origin_, j / 2 * 8 + j % 2, index * kSliceK);
    return slice;
  }

  DEVICE void add(const Slice& slice) {
    UNROLL
    for (int k = 0; k < kSliceK; ++k) {
      UNROLL
      for (int i = 0; i < Rows / 8; ++i) {
        UNROLL
        for (int j = 0; j < Columns / 4; ++j) {
          Value& value = acc.blocks[i / 2][j / 2][i % 2 * 2 + j % 2];
          value = multiply_add(slice.a[i].at[k], slice.b[j].at[k], value);
        }
      }
    }
  }

 private:
  template <class Stage>
  static DEVICE Line line(const Stage& stage, int origin, int row, int k) {
    if constexpr (Stage::kTransposed) {
      Line gathered;
      UNROLL
      for (int i = 0; i < kSliceK; ++i) gathered.at[i] = stage.template at<Value>(origin, row, k + i);
      return gathered;
    } else {
      return stage.template at<Line>(origin, row, k);
    }
  }

  int a_origin_, b_origin_;
};

}  // namespace fusemm::device::portable
