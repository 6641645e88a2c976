// Weights that are decoded in registers: their codes, with their scales, zero points and offsets.
#pragma once

#include "kernels/gemm/sm90/code_layouts.cuh"
#include "kernels/gemm/sm90/schedule.cuh"

namespace fusemm::device {

/// One number for each row and each `Group` of K. A Group of 0 is all of K. TMA copies them if their rows are
/// contiguous; supplier.cuh brings in the others.
template <class T, int Group>
struct GroupValues {
  using Type = T;
  static constexpr bool kPresent = true, kIsSupplied = false;
  static constexpr int kGroup = Group;
};

struct NoValues : GroupValues<f32, 0> {
  static constexpr bool kPresent = false;
};

/// W gives the layout of the weights' Codes, their Decoder and Scaling, and the GroupValues Scale, Zero and Offset.
/// A stage holds `Parts` of `Rows` rows each, one after the other: with two, gate and up.
template <int Rows, int TileK, class W, int Parts>
struct MixedInputLoader {
  using Weights = W;
  using Codes = typename W::Codes;
  static constexpr bool kInRegisters = true, kReordersTokens = Codes::kReordersTokens;
  static constexpr bool kIsSupplied =
      Codes::kReordersTokens || W::Scale::kIsSupplied || W::Zero::kIsSupplied || W::Offset::kIsSupplied;
  static constexpr int kParts = Parts, kPartRows = Rows;
  static constexpr int kWordK = 64 / W::Decoder::kBits;

  /// Where a part keeps one sort of GroupValues: group by group, with the rows contiguous.
  template <class V, int Start>
  struct Section : V {
    static constexpr bool kIsCopied = V::kPresent && !V::kIsSupplied;
    static constexpr int kSpan = V::kGroup == 0 ? TileK : least(V::kGroup, TileK);  ///< Of K, for one value.
    static constexpr int kGroups = TileK / kSpan, kGroupBytes = Rows * V::Type::kBits / 8;
    static constexpr int kStart = Start, kEnd = Start + (V::kPresent ? ceil_div(kGroups * kGroupBytes, 128) * 128 : 0);

    static DEVICE int first_group(int step) {
      return V::kGroup == 0 ? 0 : uint32(step * TileK) / greatest(V::kGroup, 1);
    }

    template <class Copy>
    static DEVICE void copy_box(const TensorMap& map, int batch, int row, int step, Copy copy) {
      if (kIsCopied) copy(Start, map, {row / ceil_div(8, V::Type::kBits), first_group(step), batch});
    }

    /// The values of rows `row` and `row + 1` at `k` within the stage.
    static DEVICE Run<typename V::Type, 2> pair(const char* part, uint32 row, uint32 k) {
      const int offset = Start + k / kSpan * kGroupBytes + row / 2 * (V::Type::kBits / 4);
      return *reinterpret_cast<const Run<typename V::Type, 2>*>(part + offset);
    }
  };
  using Scale = Section<typename W::Scale, Rows * TileK * W::Decoder::kBits / 8>;
  using Zero = Section<typename W::Zero, Scale::kEnd>;
  using Offset = Section<typename W::Offset, Zero::kEnd>;
  static constexpr int kPartBytes = ceil_div(Offset::kEnd, Codes::kAlignment) * Codes::kAlignment;
  static constexpr int kBytes = Parts * kPartBytes;

  struct Maps {
    struct {
      TensorMap codes, scale, zero, offset;
    } parts[Parts];
  };

  static DEVICE void prepare(const Maps& maps) {
    UNROLL
    for (const auto& part : maps.parts) {
      prefetch_map(part.codes);
      if (Scale::kIsCopied) prefetch_map(part.scale);
      if (Zero::kIsCopied) prefetch_map(part.zero);
      if (Offset::kIsCopied) prefetch_map(part.offset);
    }
  }

  static DEVICE int missing_bytes(const OperandParams&, int) { return 0; }

  /// The tile is small beside the activations', so no two blocks share it.
  template <class Copy>
  static DEVICE void for_each_box(const Maps& maps, const OperandParams&, const Multicast&, int batch, int row,
                                  int step, Copy copy) {
    UNROLL
    for (int i = 0; i < Parts; ++i) {
      const auto& part = maps.parts[i];
      const auto into_part = [&](int offset, const TensorMap& map, TmaCoordinates at) {
        copy(i * kPartBytes + offset, map, at);
      };
      Codes::for_each_box(batch, row, step, [&](int offset, TmaCoordinates at) { into_part(offset, part.codes, at); });
      Scale::copy_box(part.scale, batch, row, step, into_part);
      Zero::copy_box(part.zero, batch, row, step, into_part);
      Offset::copy_box(part.offset, batch, row, step, into_part);
    }
  }
};

}  // namespace fusemm::device
