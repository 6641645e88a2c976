// A consumer warpgroup's pass along the depth, with both operands in shared memory.
#pragma once

#include "kernels/gemm/sm90/block_scales.cuh"
#include "kernels/gemm/sm90/pipeline.cuh"

namespace fusemm::device {

/// A warpgroup's results: `kBlocks` blocks of 64 left rows, by all the right rows in instructions of `kChunk`.
/// The warpgroups take blocks in turn, so that with gate and up on the left each has the same rows of both.
template <class C>
struct Sums {
  static constexpr int kChunks = C::kRight / C::kChunk;
  static constexpr int kBlockPitch = C::kConsumers * kBlockRows;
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
    C::Mma::issue(into, C::Left::descriptor(ring.left_origin(), left_row, mma),
                  C::Right::descriptor(ring.right_origin(), right_row, mma), accumulate || i > 0);
  }
}

/// Sums stay in the tensor cores' accumulators, and the next stage is issued before the last has finished.
template <class C>
DEVICE void multiply_chained(Sums<C>& sums, Ring<C>& ring, int first_row, int steps) {
  static_assert(Sums<C>::kChunks == 1);
  // The first instruction overwrites them, but ptxas before 12.9 serializes wgmma on undefined accumulators.
  if constexpr (__CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9) clear(sums.chunks);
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
        issue_slab(sums.chunks[block][0], ring, first_row + block * Sums<C>::kBlockPitch, 0, slab,
                   step > 0 || slab > 0);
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

/// One slab of a stage for one chunk of a warpgroup's sums.
template <class C>
struct Piece {
  static constexpr int kChunks = Sums<C>::kChunks, kCount = C::Right::kSlabs * C::kBlocks * kChunks;

  int index;

  DEVICE int slab() const { return index / kChunks / C::kBlocks; }
  DEVICE int block() const { return index / kChunks % C::kBlocks; }
  DEVICE int chunk() const { return index % kChunks; }
  DEVICE int left_row(int first_row) const { return first_row + block() * Sums<C>::kBlockPitch; }
  DEVICE int right_row() const { return chunk() * C::kChunk; }

  template <class Factors>
  DEVICE Factors read(const float* scales, int first_row) const {
    Factors factors;
    factors.read(scales, slab(), left_row(first_row), right_row());
    return factors;
  }
};

/// Multiplies a stage, and adds each slab of it to the sums apart. While one warpgroup adds, the other has the tensor
/// cores. `factors_of` gives a piece's. Returns whether the next stage has arrived.
template <class Factors, class C>
DEVICE bool promote_stage(Sums<C>& sums, Ring<C>& ring, int first_row, auto factors_of) {
  constexpr int kPieces = Piece<C>::kCount;
  // Small pieces are issued together. A lone warpgroup also adds one piece while the tensor cores do the next.
  constexpr bool kStaggered = C::kConsumers == 1 && kPieces == 2 && C::kChunk == 64;
  constexpr int kTogether = kStaggered || kPieces * C::kChunk <= 64 ? kPieces : 1;
  typename Sums<C>::Chunk partial[kTogether];
  Factors factors[kTogether];
  const auto for_pieces = [&](int first, int count, auto visit) {
    UNROLL
    for (int piece = first; piece < first + count; ++piece) visit(piece % kTogether, Piece<C>{piece});
  };
  const auto issue = [&](int i, Piece<C> piece) {
    issue_slab(partial[i], ring, piece.left_row(first_row), piece.right_row(), piece.slab(), false);
    if (kStaggered || i + 1 == kTogether) commit_mmas();
  };
  const auto read_factors = [&](int i, Piece<C> piece) { factors[i] = factors_of(piece); };
  const auto add = [&](int i, Piece<C> piece) {
    auto& into = sums.chunks[piece.block()][piece.chunk()];
    UNROLL
    for (int n = 0; n < C::kChunk / 2; ++n) into[n] += factors[i].scaled(partial[i][n], n);
  };

  const int stage = ring.stage();
  bool next_is_full = false;
  UNROLL
  for (int first = 0; first < kPieces; first += kTogether) {
    const bool is_last = first + kTogether == kPieces;
    pin(partial);
    begin_mmas();
    for_pieces(first, kTogether, issue);
    // The tensor cores idle for every cycle from the wait to the next issue, so all that can is done before.
    if (Factors::kFew) for_pieces(first, kTogether, read_factors);
    if (is_last) {
      ring.advance();
      next_is_full = ring.is_full();
    }
    if constexpr (kStaggered) {
      wait_for_mmas<1>();
      pin(partial[0]);
      for_pieces(0, 1, add);
      pin(sums.chunks);
    }
    wait_for_mmas<0>();
    pin(partial);
    if (is_last) ring.release(stage);
    if (!Factors::kFew) for_pieces(first, kTogether, read_factors);
    for_pieces(first + kStaggered, kTogether - kStaggered, add);
  }
  return next_is_full;
}

/// `scales` is the first stage's first line. While stages arrive in time, one branch is all that lies between two.
template <class Factors, int FloatsPerStep, class C>
DEVICE void promote_stages(Sums<C>& sums, Ring<C>& ring, int first_row, int steps, const float* scales) {
  Factors ahead[Piece<C>::kCount];
  const auto read_ahead = [&](const float* lines) {
    UNROLL
    for (int i = 0; i < Piece<C>::kCount; ++i) ahead[i] = Piece<C>{i}.template read<Factors>(lines, first_row);
  };
  const auto factors_of = [&](Piece<C> piece) {
    if (!Factors::kAhead) return piece.template read<Factors>(scales, first_row);
    const Factors factors = ahead[piece.index];
    if (piece.index + 1 == Piece<C>::kCount) read_ahead(steps > 1 ? scales + FloatsPerStep : scales);
    return factors;
  };
  if (Factors::kAhead) read_ahead(scales);
  ROLLED
  do {
    ring.wait_until_full();
    ROLLED
    for (bool goes_on = true; goes_on; scales += FloatsPerStep) {
      goes_on = promote_stage<Factors>(sums, ring, first_row, factors_of);
      goes_on &= --steps > 0;
    }
  } while (steps > 0);
}

/// The tensor cores keep only 14 bits of an FP8 sum, so each slab of 128 terms is added to f32 sums apart.
template <class C>
DEVICE void multiply_promoted(Sums<C>& sums, Ring<C>& ring, int first_row, int steps) {
  clear(sums.chunks);
  promote_stages<NoFactors, 0>(sums, ring, first_row, steps, nullptr);
}

/// The same, with each slab multiplied by its scales.
template <class C>
DEVICE void multiply_scaled(Sums<C>& sums, Ring<C>& ring, BlockScales<C>& scales, int first_row, int steps) {
  using Pages = ScalePages<C>;
  constexpr int kStepFloats = Pages::kSlabsPerStep * Pages::kLine;
  clear(sums.chunks);
  ROLLED
  for (; steps > 0; steps -= Pages::kSteps) {
    promote_stages<BlockFactors<C>, kStepFloats>(sums, ring, first_row, least(steps, Pages::kSteps), scales.acquire());
    scales.release();
  }
}

}  // namespace fusemm::device
