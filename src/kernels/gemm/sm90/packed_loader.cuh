// Weights in fragment order (backends/native/gemm/common/fragment_order.h), with their scales, zero points and offsets.
#pragma once

#include "kernels/common/memory.cuh"
#include "kernels/gemm/sm90/dense_loader.cuh"

namespace fusemm::device {

/// One number for each row and each `Group` of K, with the rows contiguous. A Group of 0 is all of K.
template <class T, int Group>
struct GroupValues {
  using Type = T;
  static constexpr bool kPresent = true;
  static constexpr int kGroup = Group;
};

struct NoValues : GroupValues<f32, 0> {
  static constexpr bool kPresent = false;
};

/// W gives the weights' Decoder, kConstantZero, kUnitsPerBatch, and Scale, Zero and Offset, each GroupValues or
/// NoValues. A stage holds `Parts` of `Rows` rows each, one after the other: with two, gate and up.
template <int Rows, int TileK, class W, int Parts>
struct PackedLoader {
  using Weights = W;
  static constexpr bool kInRegisters = true;
  static constexpr int kParts = Parts, kPartRows = Rows;
  /// Codes come in units of 64 rows, in which each thread of a warpgroup has four words. A word is for two rows, and
  /// four threads' words together span kWordK.
  static constexpr int kWordK = 64 / W::Decoder::kBits, kUnitK = 4 * kWordK, kUnitBytes = 16 * kWarpgroup;
  static constexpr int kRowUnits = Rows / kWgmmaM;

  /// Where a part keeps one sort of GroupValues.
  template <class V, int Start>
  struct Section : V {
    static constexpr int kSpan = V::kGroup == 0 ? TileK : least(V::kGroup, TileK);  ///< Of K, for one value.
    static constexpr int kGroupBytes = Rows * V::Type::kBits / 8;
    static constexpr int kEnd = Start + (V::kPresent ? ceil_div(TileK / kSpan * kGroupBytes, 128) * 128 : 0);

    template <class Copy>
    static DEVICE void copy_box(const TensorMap& map, int batch, int row, int step, Copy copy) {
      const int group = V::kGroup == 0 ? 0 : uint32(step * TileK) / greatest(V::kGroup, 1);
      if (V::kPresent) copy(Start, map, {row / ceil_div(8, V::Type::kBits), group, batch});
    }

    /// The values of rows `row` and `row + 1` at `k` within the stage.
    static DEVICE Run<typename V::Type, 2> pair(const char* part, uint32 row, int k) {
      const int offset = Start + k / kSpan * kGroupBytes + row / 2 * (V::Type::kBits / 4);
      return *reinterpret_cast<const Run<typename V::Type, 2>*>(part + offset);
    }
  };
  using Scale = Section<typename W::Scale, TileK / kUnitK * kRowUnits * kUnitBytes>;
  using Zero = Section<typename W::Zero, Scale::kEnd>;
  using Offset = Section<typename W::Offset, Zero::kEnd>;
  static constexpr int kPartBytes = Offset::kEnd, kBytes = Parts * kPartBytes;

  struct Maps {
    struct {
      TensorMap codes, scale, zero, offset;
    } parts[Parts];
  };

  static DEVICE void prepare(const Maps& maps) {
    UNROLL
    for (const auto& part : maps.parts) {
      prefetch_map(part.codes);
      if (Scale::kPresent) prefetch_map(part.scale);
      if (Zero::kPresent) prefetch_map(part.zero);
      if (Offset::kPresent) prefetch_map(part.offset);
    }
  }

  static DEVICE int missing_bytes(const OperandParams&, int) { return 0; }

  /// The tile is small beside the activations', so no two blocks share it. Batches lie one after the other along K.
  template <class Copy>
  static DEVICE void for_each_box(const Maps& maps, const OperandParams&, const Multicast&, int batch, int row,
                                  int step, Copy copy) {
    UNROLL
    for (int i = 0; i < Parts; ++i) {
      const auto& part = maps.parts[i];
      const auto into_part = [&](int offset, const TensorMap& map, TmaCoordinates at) {
        copy(i * kPartBytes + offset, map, at);
      };
      into_part(0, part.codes, {0, row / kWgmmaM, batch * W::kUnitsPerBatch + step * (TileK / kUnitK)});
      Scale::copy_box(part.scale, batch, row, step, into_part);
      Zero::copy_box(part.zero, batch, row, step, into_part);
      Offset::copy_box(part.offset, batch, row, step, into_part);
    }
  }

  /// This thread's words of one unit.
  static DEVICE Words<16> codes(const char* part, int row_unit, int unit) {
    return reinterpret_cast<const Words<16>*>(part +
                                              (unit * kRowUnits + row_unit) * kUnitBytes)[threadIdx.x % kWarpgroup];
  }
};

}  // namespace fusemm::device
