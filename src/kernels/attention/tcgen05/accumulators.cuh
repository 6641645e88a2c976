// Moves a warp's rows between tensor memory and the registers in which the softmax has them.
#pragma once

#include "kernels/attention/softmax.cuh"
#include "kernels/common/tcgen05.cuh"
#include "kernels/common/tcgen05_layout.cuh"

namespace fusemm::device::attention {

/// The orientation of tensor memory, where a row is a lane. With M = 128 a thread has a whole row. With 64 it has 8 of
/// each 16 elements, and the thread 16 lanes away has the others. Either way they are adjacent, so the weights pair up
/// where they are.
template <int M>
struct QueriesOnLanes {
  using Rows = tcgen05::Rows<M>;
  static constexpr bool kWarpsShareKeys = true;
  static constexpr int kOctets = Rows::kLanes / 8;
  static constexpr int kSlots = 1;
  static constexpr int kRowLanes = 32 - Rows::kLanes;

  static DEVICE constexpr int slot(int, int) { return 0; }
  static DEVICE int row(int, int lane = lane_index()) { return Rows::row(lane); }
  static DEVICE int outer(int i, int e, int lane = lane_index()) { return Rows::column(lane, 4 * i + e, 4 * kOctets); }

  static DEVICE float of_row(const float (&values)[kOctets], int slot) {
    float own = 0;
    UNROLL
    for (int i = 0; i < kOctets; ++i) {
      const float value = __shfl_sync(kAllLanes, values[i], row(slot) % 8 * 4);
      if (row(slot) / 8 == i) own = value;
    }
    return own;
  }

  template <class T>
  static DEVICE uint32 operand(const float (&acc)[kOctets][4], int octet, int half) {
    return T::encode_pair(acc[octet][2 * half], acc[octet][2 * half + 1]);
  }
};

template <class O, int Blocks>
DEVICE Accumulators<O, Blocks> load_accumulators(uint32 address) {
  constexpr int kWords = 4 * O::kOctets;
  uint32 words[Blocks][kWords];
  UNROLL
  for (int block = 0; block < Blocks; ++block) tcgen05::load<O::Rows::kLanes>(address + 16 * block, words[block]);
  tcgen05::wait_for_loads();
  Accumulators<O, Blocks> loaded;
  UNROLL
  for (int n = 0; n < Blocks * kWords; ++n)
    loaded.at[n / kWords][n % kWords / 4][n % 4] = __uint_as_float(words[n / kWords][n % kWords]);
  return loaded;
}

// The caller waits for the stores.

template <class O, int Blocks>
DEVICE void store_accumulators(uint32 address, const Accumulators<O, Blocks>& accumulators) {
  UNROLL
  for (int block = 0; block < Blocks; ++block) {
    uint32 words[4 * O::kOctets];
    UNROLL
    for (int n = 0; n < 4 * O::kOctets; ++n) words[n] = __float_as_uint(accumulators.at[block][n / 4][n % 4]);
    tcgen05::store<O::Rows::kLanes>(address + 16 * block, words);
  }
}

/// As operand A, which has two keys in a column.
template <class O, int Blocks>
DEVICE void store_weights(uint32 address, const Octet (&weights)[Blocks][O::kOctets]) {
  UNROLL
  for (int block = 0; block < Blocks; ++block) {
    uint32 words[2 * O::kOctets];
    UNROLL
    for (int n = 0; n < 2 * O::kOctets; ++n) words[n] = weights[block][n / 2].halves[n % 2];
    tcgen05::store<O::Rows::kLanes>(address + 8 * block, words);
  }
}

}  // namespace fusemm::device::attention
