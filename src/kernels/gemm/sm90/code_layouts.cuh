// Where a stage keeps `Rows` x `TileK` codes of `Bits` each, and how a consumer thread gets its decoder's words.
//
// A word is for two adjacent rows, and those of four threads together span 64 bits of each. A layout has:
//   for_each_box       as a loader does
//   kUnitK, Unit       the K for which a thread reads its codes at once, and the registers that hold them
//   read(part, unit)   does that, for a warpgroup that starts at the constructor's row
//   word(unit, i)      the unit's i-th word
#pragma once

#include "kernels/common/memory.cuh"
#include "kernels/gemm/common/bit_tricks.cuh"
#include "kernels/gemm/sm90/tma.cuh"
#include "kernels/gemm/sm90/wgmma.cuh"

namespace fusemm::device {

/// Packed codes (backends/native/gemm/common/fragment_order.h), whose words are ready.
template <int Rows, int TileK, int Bits, int ActivationBits>
class FragmentOrder {
 public:
  static constexpr int kUnitK = 256 / Bits, kAlignment = 128;
  using Unit = Words<16>;

  /// A box for each 64 rows leaves the map a dimension for batches, so that K ends in zeros and not in another's codes.
  static DEVICE void for_each_box(int batch, int row, int step, auto copy) {
    UNROLL
    for (int i = 0; i < Rows / kWgmmaM; ++i)
      copy(i * kUnits * kUnitBytes, {(row / kWgmmaM + i) * (kUnitBytes / 8), step * kUnits, batch});
  }

  DEVICE explicit FragmentOrder(int first_row) : strip_(first_row / kWgmmaM) {}

  DEVICE Unit read(const char* part, int unit) const {
    return reinterpret_cast<const Unit*>(part + (strip_ * kUnits + unit) * kUnitBytes)[threadIdx.x % kWarpgroup];
  }

  static DEVICE uint32 word(const Unit& unit, int i) { return unit.word[i]; }

 private:
  static constexpr int kUnits = TileK / kUnitK, kUnitBytes = 16 * kWarpgroup;

  int strip_;
};

/// Codes as the caller keeps them, in swizzled lines along K. Four threads read the same 16 bytes of a row, which costs
/// shared memory no more than one would, and each picks its own out of them.
template <int Rows, int TileK, int Bits, int ActivationBits>
class KMajor {
 public:
  static constexpr int kUnitK = 128 / Bits, kAlignment = 1024;
  struct Unit {
    Words<16> rows[2];
  };

  static DEVICE void for_each_box(int batch, int row, int step, auto copy) {
    UNROLL
    for (int i = 0; i < kRowBytes / kLine; ++i) copy(i * Rows * kLine, {step * kRowBytes + i * kLine, row, batch});
  }

  DEVICE explicit KMajor(int first_row) {
    const uint32 thread = threadIdx.x % kWarpgroup, start = (first_row + thread / 4 * 2) * kLine;
    start_ = start | start / 128 % kUnitsInLine * 16;
    // Of each eight bytes: two that are adjacent, or two that are four apart.
    own_bytes_ = kTakesAdjacentBytes ? 0x10 + thread % 4 * 0x22 : 0x40 + thread % 4 * 0x11;
  }

  DEVICE Unit read(const char* part, int unit) const {
    const auto line = [&](int row) {
      const uint32 within = (unit % kUnitsInLine ^ row * kLine / 128) * 16;
      return *reinterpret_cast<const Words<16>*>(part + (unit / kUnitsInLine * Rows + row) * kLine + (start_ ^ within));
    };
    return {line(0), line(1)};
  }

  DEVICE uint32 word(const Unit& unit, int i) const {
    const auto own = [&](int row, int eight) {
      return pick_bytes(unit.rows[row].word[2 * eight], unit.rows[row].word[2 * eight + 1], own_bytes_);
    };
    if constexpr (Bits == 8) return pick_bytes(own(0, i), own(1, i), 0x5410);
    // The rows' nibbles are interleaved for both of the unit's words at once.
    const uint32 first = pick_bytes(own(0, 0), own(0, 1), 0x5410), second = pick_bytes(own(1, 0), own(1, 1), 0x5410);
    const uint32 low = blend(first, second * 16, 0x0f0f0f0f), high = blend(first >> 4, second, 0x0f0f0f0f);
    return pick_bytes(low, high, (kTakesAdjacentBytes ? 0x5140 : 0x5410) + i * 0x2222);
  }

 private:
  static constexpr int kRowBytes = TileK * Bits / 8, kLine = least(kRowBytes, 128), kUnitsInLine = kLine / 16;
  static constexpr bool kTakesAdjacentBytes = ActivationBits == 2 * Bits;

  uint32 start_, own_bytes_;
};

}  // namespace fusemm::device
