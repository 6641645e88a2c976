// A consumer warpgroup's pass along the depth, with both operands in shared memory.
#pragma once

#include "kernels/hopper/pipeline.cuh"

namespace fusemm::device {

/// A warpgroup's results: `kBlocks` blocks of 64 left rows, by all the right rows in instructions of `kChunk`.
template <class C>
struct Sums {
  static constexpr int kChunks = C::kRight / C::kChunk;
  using Chunk = typename C::Accumulator[C::kChunk / 2];

  Chunk chunks[C::kBlocks][kChunks];

  /// Accumulator `i` of a block, as if one instruction spanned all the right rows.
  DEVICE auto at(int block, int i) const { return chunks[block][i / (C::kChunk / 2)][i % (C::kChunk / 2)]; }
};

/// One slab of a stage into one chunk of accumulators.
template <class C>
DEVICE void issue_slab(typename Sums<C>::Chunk& into, const Ring<C>& ring, int left_row, int right_row, int slab,
                       bool accumulate) {
  UNROLL
  for (int i = 0; i < C::Right::kMmasPerSlab; ++i) {
    const int mma = slab * C::Right::kMmasPerSlab + i;
    C::Mma::issue(into, C::Left::descriptor(ring.left(), left_row, mma),
                  C::Right::descriptor(ring.right(), right_row, mma), accumulate || i > 0);
  }
}

/// Sums stay in the tensor cores' accumulators, and the next stage is issued before the last has finished.
template <class C>
DEVICE void multiply_chained(Sums<C>& sums, Ring<C>& ring, int first_row, int steps) {
  static_assert(Sums<C>::kChunks == 1);
  int previous = 0;
  ROLLED
  for (int step = 0; step < steps; ++step, ring.advance()) {
    ring.wait_until_full();
    pin(sums.chunks);
    begin_mmas();
    UNROLL
    for (int slab = 0; slab < C::Right::kSlabs; ++slab) {
      UNROLL
      for (int block = 0; block < C::kBlocks; ++block) {
        issue_slab(sums.chunks[block][0], ring, first_row + block * kBlockRows, 0, slab, step > 0 || slab > 0);
      }
    }
    commit_mmas();
    wait_for_mmas<1>();
    if (step > 0) ring.release(previous);
    previous = ring.stage();
  }
  wait_for_mmas<0>();
  pin(sums.chunks);
  ring.release(previous);
}

/// The tensor cores keep only 14 bits of an FP8 sum, so each slab of 128 terms is added to f32 sums apart.
/// While one warpgroup adds, the other has the tensor cores.
template <class C>
DEVICE void multiply_promoted(Sums<C>& sums, Ring<C>& ring, int first_row, int steps) {
  constexpr int kChunks = Sums<C>::kChunks;
  constexpr int kParts = C::Right::kSlabs * C::kBlocks * kChunks;
  constexpr int kTogether = kParts * C::kChunk <= 64 ? kParts : 1;  // Small parts share one wait.
  typename Sums<C>::Chunk partial[kTogether];
  clear(sums.chunks);
  ROLLED
  for (int step = 0; step < steps; ++step, ring.advance()) {
    ring.wait_until_full();
    UNROLL
    for (int first = 0; first < kParts; first += kTogether) {
      pin(partial);
      begin_mmas();
      UNROLL
      for (int part = first; part < first + kTogether; ++part) {
        issue_slab(partial[part - first], ring, first_row + part / kChunks % C::kBlocks * kBlockRows,
                   part % kChunks * C::kChunk, part / kChunks / C::kBlocks, false);
      }
      commit_mmas();
      wait_for_mmas<0>();
      pin(partial);
      if (first + kTogether == kParts) ring.release(ring.stage());
      UNROLL
      for (int part = first; part < first + kTogether; ++part) {
        UNROLL
        for (int i = 0; i < C::kChunk / 2; ++i) {
          sums.chunks[part / kChunks % C::kBlocks][part % kChunks][i] += partial[part - first][i];
        }
      }
    }
  }
}

}  // namespace fusemm::device
