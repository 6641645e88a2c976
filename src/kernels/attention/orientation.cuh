// The two ways to put query rows and the cache on tensor cores that multiply 16 by 8. Tensor memory has a third.
//
// Both matmuls have the rows on one side and 16 *outer* elements of the cache on the other: keys for the scores, and
// dimensions for the result. A warp has `kOctets` times 8 rows, and its accumulators are float[kOctets][4]. An
// orientation says which row and outer element accumulator (i, e) has; the softmax and the merge follow from that.
#pragma once

#include "kernels/common/mma_sync.cuh"

namespace fusemm::device::attention {

/// 16 outer by 16 inner elements, in the order of mma.sync's A operand: the outer half changes first.
struct Fragment {
  uint32 quarters[4];
};

/// Eight rows by 16 inner elements. Lane 4 g + q has inner 2 q and 2 q + 1 of each half, for row g.
struct Octet {
  uint32 halves[2];
};

/// For few rows, which would leave M empty. Warps have the same rows and different keys.
template <int Rows>
struct KeysOnM {
  static constexpr bool kWarpsShareKeys = false;
  static constexpr int kOctets = Rows / 8;
  static constexpr int kSlots = 2 * kOctets;  ///< The rows that a thread has.
  static constexpr int kRowLanes = 0b11100;   ///< The bits in which lanes with the same rows differ.

  static DEVICE constexpr int slot(int i, int e) { return 2 * i + e % 2; }
  static DEVICE int row(int slot, int lane = lane_index()) { return slot / 2 * 8 + lane % 4 * 2 + slot % 2; }
  static DEVICE int outer(int, int e, int lane = lane_index()) { return lane / 4 + e / 2 * 8; }

  /// A slot's own, of values that lane 4 g + q has for row g of each octet.
  static DEVICE float of_row(const float (&values)[kOctets], int slot) {
    return __shfl_sync(kAllLanes, values[slot / 2], row(slot) % 8 * 4);
  }

  template <class T>
  static DEVICE void multiply(float (&acc)[kOctets][4], const Fragment& cache, const Octet (&rows)[kOctets]) {
    UNROLL
    for (int i = 0; i < kOctets; ++i) mma<T>(acc[i], cache.quarters, rows[i].halves);
  }

  /// Turns the first matmul's accumulators into the second's operand.
  template <class T>
  static DEVICE uint32 operand(const float (&acc)[kOctets][4], int octet, int half) {
    uint32 word = T::encode_pair(acc[octet][2 * half], acc[octet][2 * half + 1]);
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
    return word;
  }
};

/// For many rows. Warps have the same keys and different rows. wgmma has this order too.
struct QueriesOnM {
  static constexpr bool kWarpsShareKeys = true;
  static constexpr int kOctets = 2;
  static constexpr int kSlots = 2;
  static constexpr int kRowLanes = 0b00011;

  static DEVICE constexpr int slot(int, int e) { return e / 2; }
  static DEVICE int row(int slot, int lane = lane_index()) { return slot * 8 + lane / 4; }
  static DEVICE int outer(int i, int e, int lane = lane_index()) { return i * 8 + lane % 4 * 2 + e % 2; }
  static DEVICE float of_row(const float (&values)[2], int slot) { return values[slot]; }

  template <class T>
  static DEVICE void multiply(float (&acc)[2][4], const Fragment& cache, const Octet (&rows)[2]) {
    const uint32 a[4]{rows[0].halves[0], rows[1].halves[0], rows[0].halves[1], rows[1].halves[1]};
    UNROLL
    for (int i = 0; i < 2; ++i) {
      const uint32 b[2]{cache.quarters[i], cache.quarters[i + 2]};
      mma<T>(acc[i], a, b);
    }
  }

  template <class T>
  static DEVICE uint32 operand(const float (&acc)[2][4], int octet, int half) {
    return T::encode_pair(acc[half][2 * octet], acc[half][2 * octet + 1]);
  }
};

}  // namespace fusemm::device::attention
