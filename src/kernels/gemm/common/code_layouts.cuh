// Where a stage keeps `Rows` x `TileK` codes of `Bits` each, and how a consumer thread gets its decoder's words.
//
// A word is for two adjacent rows, and those of four threads together span 64 bits of each. 128 threads would cover a
// *strip* of 64 rows, and a layout is made for a strip's first row and for one of those threads. It has:
//   for_each_box        the boxes in which TMA brings a stage
//   place(line, chunk)  where a stage keeps 16 bytes of a line, which is a row, or with kHasLinesOfK a unit of K
//   kUnitK, Unit        the K for which a thread reads its codes at once, and the registers that hold them
//   read(part, unit)    does that. The next 16 rows of the strip lie kFragmentBytes further on
//   word(unit, i, row)  the word and the side of it that have a row's codes of the unit's i-th part of K
//   kReordersTokens     whether the words have K in another order, which `reorder` gives the tokens too
#pragma once

#include "kernels/common/memory.cuh"
#include "kernels/common/mma_sync.cuh"

namespace fusemm::device {

inline constexpr int kStripRows = 64;

struct WordSide {
  uint32 word;
  int side;
};

/// Packed codes (backends/native/gemm/common/fragment_order.h), whose words are ready.
template <int Rows, int TileK, int Bits>
class FragmentOrder {
 public:
  static constexpr int kUnitK = 256 / Bits, kUnits = TileK / kUnitK, kBytes = Rows * TileK * Bits / 8;
  static constexpr int kAlignment = 128, kFragmentBytes = 512;
  static constexpr bool kHasLinesOfK = true, kReordersTokens = false;
  using Unit = Words<16>;

  /// A box for each 64 rows leaves the map a dimension for batches, so that K ends in zeros and not in another's codes.
  static DEVICE void for_each_box(int batch, int row, int step, auto copy) {
    UNROLL
    for (int i = 0; i < Rows / kStripRows; ++i)
      copy(i * kUnits * kUnitBytes, {(row / kStripRows + i) * (kUnitBytes / 8), step * kUnits, batch});
  }

  static DEVICE uint32 place(uint32 line, uint32 chunk) {
    return (chunk / 128 * kUnits + line) * kUnitBytes + chunk % 128 * 16;
  }

  DEVICE FragmentOrder(int first_row, uint32 thread)
      : start_(pinned(first_row / kStripRows * kUnits * kUnitBytes + thread * sizeof(Unit))) {}

  DEVICE Unit read(const char* part, int unit) const {
    return *reinterpret_cast<const Unit*>(part + unit * kUnitBytes + start_);
  }

  static DEVICE WordSide word(const Unit& unit, int i, int row) { return {unit.word[i], row}; }

 private:
  static constexpr int kUnitBytes = 2048;

  uint32 start_;
};

/// Elements as the caller keeps them, in swizzled lines along K. A line is cut into chunks of 16 bytes. `Alike`
/// adjacent rows have the same swizzle, so that one ldmatrix can take every so many rows without a bank conflict.
template <int Rows, int TileK, int Bits, int Alike = 1>
class SwizzledLines {
 public:
  static constexpr int kRowBytes = TileK * Bits / 8, kLine = least(kRowBytes, 128), kBytes = Rows * kRowBytes;
  static constexpr int kAlignment = 1024, kFragmentBytes = 16 * kLine;
  static constexpr bool kHasLinesOfK = false;

  static DEVICE void for_each_box(int batch, int row, int step, auto copy) {
    UNROLL
    for (int i = 0; i < kRowBytes / kLine; ++i) copy(i * Rows * kLine, {step * kRowBytes + i * kLine, row, batch});
  }

  static DEVICE uint32 place(uint32 row, uint32 chunk) {
    return chunk / kChunksInLine * Rows * kLine + swizzled(row, chunk % kChunksInLine);
  }

 protected:
  DEVICE SwizzledLines(uint32 row, uint32 chunk) : start_(swizzled(row, chunk)) {}

  /// A chunk, counted from the constructor's. The two counts must have no bit in common.
  DEVICE const char* at(const char* part, int row, int chunk) const {
    const uint32 within = swizzled(row, chunk % kChunksInLine) % kLine;
    return part + (chunk / kChunksInLine * Rows + row) * kLine + (start_ ^ within);
  }

 private:
  static constexpr int kChunksInLine = kLine / 16;

  static DEVICE uint32 swizzled(uint32 row, uint32 chunk) {
    return row * kLine + (chunk ^ row * kLine / 128 / Alike % kChunksInLine) * 16;
  }

  uint32 start_;
};

/// Four threads read the same chunk, which costs shared memory no more than one would, and each picks out its codes.
/// With `HighFirst`, a byte's high nibble comes first along K, as bitsandbytes has it.
template <int Rows, int TileK, int Bits, int ActivationBits, bool HighFirst>
class KMajor : public SwizzledLines<Rows, TileK, Bits> {
 public:
  static constexpr int kUnitK = 128 / Bits;
  static constexpr bool kReordersTokens = false;
  struct Unit {
    Words<16> rows[2];
  };

  DEVICE KMajor(int first_row, uint32 thread)
      : SwizzledLines<Rows, TileK, Bits>(first_row + thread / 4 * 2, 0),
        own_bytes_(kTakesAdjacentBytes ? 0x10 + threadIdx.x % 4 * 0x22 : 0x40 + threadIdx.x % 4 * 0x11) {}

  DEVICE Unit read(const char* part, int unit) const {
    const auto line = [&](int row) { return *reinterpret_cast<const Words<16>*>(this->at(part, row, unit)); };
    return {line(0), line(1)};
  }

  DEVICE WordSide word(const Unit& unit, int i, int row) const { return {gather(unit, i), row}; }

 private:
  DEVICE uint32 gather(const Unit& unit, int i) const {
    const auto own = [&](int row, int eight) {
      return pick_bytes(unit.rows[row].word[2 * eight], unit.rows[row].word[2 * eight + 1], own_bytes_);
    };
    if constexpr (Bits == 8) {
      return pick_bytes(own(0, i), own(1, i), 0x5410);
    } else {  // Nibbles are interleaved for both of the unit's words at once.
      const uint32 first = pick_bytes(own(0, 0), own(0, 1), 0x5410), second = pick_bytes(own(1, 0), own(1, 1), 0x5410);
      const uint32 low = blend(first, second << 4, 0x0f0f0f0f), high = blend(first >> 4, second, 0x0f0f0f0f);
      return pick_bytes(HighFirst ? high : low, HighFirst ? low : high,
                        (kTakesAdjacentBytes ? 0x5140 : 0x5410) + i * 0x2222);
    }
  }

  /// Of each eight bytes a thread takes two that are adjacent, or two that are four apart.
  static constexpr bool kTakesAdjacentBytes = ActivationBits == 2 * Bits;

  uint32 own_bytes_;
};

/// With few tokens it is less work to suit them to the nibbles. Each thread takes a quarter of a chunk as it is, and
/// multiplies its even nibbles in one wgmma and its odd ones in the next.
template <int Rows, int TileK, bool HighFirst>
class KMajorByWords : public SwizzledLines<Rows, TileK, 4> {
 public:
  static constexpr int kUnitK = 64;
  static constexpr bool kReordersTokens = true;
  struct Unit {
    uint32 words[4];  ///< Both rows of one chunk, and then of the next.
  };

  DEVICE KMajorByWords(int first_row, uint32 thread)
      : SwizzledLines<Rows, TileK, 4>(first_row + thread / 32 * 16 + lane_index() % 8 * 2 + lane_index() / 8 % 2,
                                      lane_index() / 16) {}

  DEVICE Unit read(const char* part, int unit) const {
    Unit loaded;
    load_matrices<false>(loaded.words, this->at(part, 0, 2 * unit));
    return loaded;
  }

  static DEVICE WordSide word(const Unit& unit, int i, int row) {
    return {unit.words[i / 2 * 2 + row], i % 2 != HighFirst};
  }

  /// From the four chunks of a token's 32 elements, the one that belongs in place `i`.
  static DEVICE Words<16> reorder(const Words<16> (&chunks)[4], int i) {
    Words<16> result;
    UNROLL
    for (int thread = 0; thread < 4; ++thread) {
      const uint32* words = chunks[thread].word + i % 2;
      result.word[thread] = pick_bytes(words[0], words[2], i < 2 ? 0x5410 : 0x7632);
    }
    return result;
  }
};

}  // namespace fusemm::device
