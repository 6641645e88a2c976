// Reads one array of an operand (its data, scales, zero points or offsets) for a run of adjacent points.
#pragma once

#include "kernels/common/memory.cuh"
#include "kernels/common/mma_sync.cuh"

namespace fusemm::device::portable {

/// An array of format T. The generated `Address` has `buffer(p)` and the three parts of an element's offset,
/// `batch_offset`, `row_offset` and `column_offset`. They count bytes, or elements if those are smaller.
///
/// Along a run, `Repeat` points share an element and one load takes `Vector` elements. If `Realigned`, runs may start
/// anywhere: the loads take the aligned vectors around them, and the elements are shifted into place in registers.
template <class Address, class T, int Repeat, int Vector, bool Realigned>
struct Source : Address {
  using Format = T;
  static constexpr int kRepeat = Repeat;
  static constexpr int kVector = Vector;
  static constexpr bool kRealigned = Realigned;
};

/// Stands for a source that an operand lacks.
struct Absent {};

/// A point of an operand, and the count of its rows. The row may lie past the last.
template <class IndexK>
struct Place {
  int batch, row, rows;
  IndexK k;
};

struct Location {
  const char* byte;
  uint32 bit;
};

/// Rows past the edge repeat the last `vector` rows. What they hold reaches no result.
template <class S, class Arguments, class IndexK>
DEVICE Location locate(const Arguments& p, Place<IndexK> at, int vector = 1) {
  const int64 offset =
      S::batch_offset(p, at.batch) + S::column_offset(p, at.k) + S::row_offset(p, least(at.row, at.rows - vector));
  if constexpr (S::Format::kBits == 4) {
    return {S::buffer(p) + (offset >> 1), static_cast<uint32>(offset & 1) * 4};
  } else {
    return {S::buffer(p) + offset, 0};
  }
}

/// One element, with the interface of a Fetched.
template <class S>
struct Element {
  typename S::Format::Value value;

  template <class Arguments, class IndexK>
  DEVICE Element(const Arguments& p, Place<IndexK> at) {
    const Location location = locate<S>(p, at);
    value = load<typename S::Format>(location.byte, location.bit / 4);
  }

  DEVICE auto operator[](int) const { return value; }
};

template <>
struct Element<Absent> {
  DEVICE Element(const auto&...) {}
};

/// What a run of `Width` points needs of a source, just as it was loaded: nothing waits for it until it is used.
template <class S, int Width, bool Transposed>
struct Fetched {
  using T = typename S::Format;
  static constexpr int kLoadBits = S::kVector * T::kBits;
  static constexpr int kLoadWords = greatest(kLoadBits / 32, 1);
  static constexpr int kLoadPoints = S::kRepeat * S::kVector;
  static constexpr int kLoads = Width / kLoadPoints + S::kRealigned;
  /// Whether `words` holds the run's elements with no gaps.
  static constexpr bool kDense = kLoadBits >= 32 && S::kRepeat == 1;

  uint32 words[kLoads * kLoadWords];

  template <class Arguments, class IndexK>
  DEVICE void fetch(const Arguments& p, Place<IndexK> first) {
    UNROLL
    for (int i = 0; i < kLoads; ++i) {
      if constexpr (S::kRealigned) {
        take(i, aligned_down(locate<S>(p, first).byte) + i * kLoadBits / 8);
      } else {
        Place<IndexK> at = first;
        at.row += Transposed ? i * kLoadPoints : 0;
        at.k += Transposed ? 0 : i * kLoadPoints;
        const Location location = locate<S>(p, at, Transposed ? S::kVector : 1);
        take(i, location.byte);
        if constexpr (kLoadBits == 4) words[i] >>= location.bit;
      }
    }
  }

  /// How many bits into its first vector the run at `first` starts.
  template <class Arguments, class IndexK>
  static DEVICE uint32 shift_of(const Arguments& p, Place<IndexK> first) {
    const Location location = locate<S>(p, first);
    return 8 * (location.byte - aligned_down(location.byte)) + location.bit;
  }

  /// Registers cannot be indexed, so whole words move by one select for each bit of their distance.
  DEVICE void realign(uint32 shift) {
    constexpr int kWords = (kLoads - 1) * kLoadWords;
    UNROLL
    for (int distance = kLoadWords / 2; distance > 0; distance /= 2) {
      const bool moves = (shift & 32 * distance) != 0;
      UNROLL
      for (int i = 0; i < kWords + kLoadWords / 2; ++i) {
        if (i < kWords + distance) words[i] = moves ? words[i + distance] : words[i];
      }
    }
    if constexpr (T::kBits < 32) {
      UNROLL
      for (int i = 0; i < kWords; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], shift);
    }
  }

  DEVICE typename T::Value operator[](int point) const {
    const int bit = point / kLoadPoints * kLoadWords * 32 + point % kLoadPoints / S::kRepeat * T::kBits;
    typename T::Bits bits;
    if constexpr (T::kBits >= 32) {
      memcpy(&bits, &words[bit / 32], sizeof(bits));
    } else {
      bits = words[bit / 32] >> bit % 32;
    }
    return T::decode(bits);
  }

 private:
  static DEVICE const char* aligned_down(const char* address) {
    address = reinterpret_cast<const char*>(reinterpret_cast<uint64>(address) & -uint64{kLoadBits / 8});
    __builtin_assume(__isGlobal(address));
    return address;
  }

  DEVICE void take(int i, const char* address) {
    const auto loaded = *reinterpret_cast<const Words<greatest(kLoadBits / 8, 1)>*>(address);
    UNROLL
    for (int w = 0; w < kLoadWords; ++w) words[i * kLoadWords + w] = loaded.word[w];
  }
};

template <int Width, bool Transposed>
struct Fetched<Absent, Width, Transposed> {
  DEVICE void fetch(const auto&...) {}
};

}  // namespace fusemm::device::portable
