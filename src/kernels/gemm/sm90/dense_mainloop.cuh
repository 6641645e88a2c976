// A consumer warpgroup's pass along K, with both operands in shared memory.
#pragma once

#include "kernels/gemm/sm90/block_scales.cuh"
#include "kernels/gemm/sm90/pipeline.cuh"

namespace fusemm::device {

/// A warpgroup's results: a fragment for each of `kRepeatsM` by `kRepeatsN` wgmmas of 64 by `kWgmmaN`. The warpgroups
/// take 64 rows of A in turn, so that where A is gate and up, each has the same rows of both.
template <class C>
struct Accumulators {
  static constexpr int kRepeatsN = C::kMmaN / C::kWgmmaN;
  static constexpr int kRepeatPitch = C::kConsumers * kWgmmaM;
  using Fragment = typename C::Accumulator[C::kWgmmaN / 2];

  Fragment fragments[C::kRepeatsM][kRepeatsN];

  /// Accumulator `i` of one repeat along M, as if one instruction spanned all the rows of B.
  DEVICE auto& at(int repeat, int i) { return fragments[repeat][i / (C::kWgmmaN / 2)][i % (C::kWgmmaN / 2)]; }
  DEVICE auto at(int repeat, int i) const { return fragments[repeat][i / (C::kWgmmaN / 2)][i % (C::kWgmmaN / 2)]; }
};

/// One atom of a stage into one fragment of accumulators.
template <class Mma, class C>
DEVICE void issue_atom(typename C::Accumulator* into, const Pipeline<C>& pipeline, int a_row, int b_row, int atom,
                       bool accumulate) {
  UNROLL
  for (int i = 0; i < C::B::kMmasPerAtom; ++i) {
    const int mma = atom * C::B::kMmasPerAtom + i;
    Mma::issue(into, C::A::descriptor(pipeline.a_origin(), a_row, mma),
               C::B::descriptor(pipeline.b_origin(), b_row, mma), accumulate || i > 0);
  }
}

/// The next stage is issued before the last has finished.
template <class Mma, class C>
DEVICE void chain_stages(Accumulators<C>& acc, Pipeline<C>& pipeline, int first_row, int steps) {
  static_assert(Accumulators<C>::kRepeatsN == 1);
  int previous = 0;
  ROLLED
  for (int step = 0; step < steps; ++step, pipeline.advance()) {
    pipeline.wait_until_full();
    wgmma_fence();
    UNROLL
    for (int atom = 0; atom < C::B::kAtoms; ++atom) {
      UNROLL
      for (int repeat = 0; repeat < C::kRepeatsM; ++repeat) {
        issue_atom<Mma>(acc.fragments[repeat][0], pipeline, first_row + repeat * Accumulators<C>::kRepeatPitch, 0, atom,
                        step > 0 || atom > 0);
      }
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (step > 0) pipeline.release(previous);
    previous = pipeline.stage();
  }
  wgmma_wait<0>();
  pipeline.release(previous);
}

/// The tensor cores accumulate all of K. An elastic kernel has a loop for each `width` of B.
template <class C>
DEVICE void multiply_chained(Accumulators<C>& acc, Pipeline<C>& pipeline, int first_row, int steps, int width) {
  // The first instruction overwrites them, but ptxas serializes wgmma on undefined accumulators: before 12.9, and where
  // they meet those of a tile that was skipped or shared.
  if constexpr (C::kExperts > 0 || C::kStreamK || (__CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9))
    clear(acc.fragments);
  fence_operand(acc.fragments);
  C::with_mma(width, [&]<class Mma>(Mma) INLINED { chain_stages<Mma>(acc, pipeline, first_row, steps); });
  fence_operand(acc.fragments);
}

/// One atom of a stage for one fragment of a warpgroup's accumulators.
template <class C>
struct StagePiece {
  static constexpr int kRepeatsN = Accumulators<C>::kRepeatsN, kCount = C::B::kAtoms * C::kRepeatsM * kRepeatsN;

  int index;

  DEVICE int atom() const { return index / kRepeatsN / C::kRepeatsM; }
  DEVICE int repeat_m() const { return index / kRepeatsN % C::kRepeatsM; }
  DEVICE int repeat_n() const { return index % kRepeatsN; }
  DEVICE int a_row(int first_row) const { return first_row + repeat_m() * Accumulators<C>::kRepeatPitch; }
  DEVICE int b_row() const { return repeat_n() * C::kWgmmaN; }

  template <class Factors>
  DEVICE Factors read(const float* scales, int first_row) const {
    Factors factors;
    factors.read(scales, atom(), a_row(first_row), b_row());
    return factors;
  }
};

/// Multiplies a stage, and adds each atom of it to the accumulators apart. While one warpgroup adds, the other has the
/// tensor cores. `factors_of` gives a piece's. Returns whether the next stage has arrived.
template <class Mma, class Factors, class C>
DEVICE bool promote_stage(Accumulators<C>& acc, Pipeline<C>& pipeline, int first_row, auto factors_of) {
  constexpr int kPieces = StagePiece<C>::kCount;
  // Small pieces are issued together. A lone warpgroup also adds one piece while the tensor cores do the next.
  constexpr bool kStaggered = C::kConsumers == 1 && kPieces == 2 && C::kWgmmaN == 64;
  constexpr int kTogether = kStaggered || kPieces * C::kWgmmaN <= 64 ? kPieces : 1;
  typename C::Accumulator partial[kTogether][Mma::kN / 2];
  Factors factors[kTogether];
  const auto for_pieces = [&](int first, int count, auto visit) {
    UNROLL
    for (int piece = first; piece < first + count; ++piece) visit(piece % kTogether, StagePiece<C>{piece});
  };
  const auto issue = [&](int i, StagePiece<C> piece) {
    issue_atom<Mma>(partial[i], pipeline, piece.a_row(first_row), piece.b_row(), piece.atom(), false);
    if (kStaggered || i + 1 == kTogether) wgmma_commit();
  };
  const auto read_factors = [&](int i, StagePiece<C> piece) { factors[i] = factors_of(piece); };
  const auto add = [&](int i, StagePiece<C> piece) {
    auto& into = acc.fragments[piece.repeat_m()][piece.repeat_n()];
    UNROLL
    for (int n = 0; n < Mma::kN / 2; ++n) into[n] += factors[i].scaled(partial[i][n], n);
  };

  const int stage = pipeline.stage();
  bool next_is_full = false;
  UNROLL
  for (int first = 0; first < kPieces; first += kTogether) {
    const bool is_last = first + kTogether == kPieces;
    fence_operand(partial);
    wgmma_fence();
    for_pieces(first, kTogether, issue);
    // The tensor cores idle for every cycle from the wait to the next issue, so all that can is done before.
    if (Factors::kFew) for_pieces(first, kTogether, read_factors);
    if (is_last) {
      pipeline.advance();
      next_is_full = pipeline.is_full();
    }
    if constexpr (kStaggered) {
      wgmma_wait<1>();
      fence_operand(partial[0]);
      for_pieces(0, 1, add);
      fence_operand(acc.fragments);
    }
    wgmma_wait<0>();
    fence_operand(partial);
    if (is_last) pipeline.release(stage);
    if (!Factors::kFew) for_pieces(first, kTogether, read_factors);
    for_pieces(first + kStaggered, kTogether - kStaggered, add);
  }
  return next_is_full;
}

/// `scales` is the first stage's first line. While stages arrive in time, one branch is all that lies between two.
template <class Mma, class Factors, int FloatsPerStep, class C>
DEVICE void promote_stages(Accumulators<C>& acc, Pipeline<C>& pipeline, int first_row, int steps, const float* scales) {
  Factors ahead[StagePiece<C>::kCount];
  const auto read_ahead = [&](const float* lines) {
    UNROLL
    for (int i = 0; i < StagePiece<C>::kCount; ++i)
      ahead[i] = StagePiece<C>{i}.template read<Factors>(lines, first_row);
  };
  const auto factors_of = [&](StagePiece<C> piece) {
    if (!Factors::kAhead) return piece.template read<Factors>(scales, first_row);
    const Factors factors = ahead[piece.index];
    if (piece.index + 1 == StagePiece<C>::kCount) read_ahead(steps > 1 ? scales + FloatsPerStep : scales);
    return factors;
  };
  if (Factors::kAhead) read_ahead(scales);
  ROLLED
  do {
    pipeline.wait_until_full();
    ROLLED
    for (bool goes_on = true; goes_on; scales += FloatsPerStep) {
      goes_on = promote_stage<Mma, Factors>(acc, pipeline, first_row, factors_of);
      goes_on &= --steps > 0;
    }
  } while (steps > 0);
}

/// The tensor cores keep only 14 bits of an FP8 sum, so each atom of 128 terms is added to f32 accumulators apart.
template <class C>
DEVICE void multiply_promoted(Accumulators<C>& acc, Pipeline<C>& pipeline, int first_row, int steps, int width) {
  clear(acc.fragments);
  C::with_mma(width, [&]<class Mma>(Mma)
                         INLINED { promote_stages<Mma, NoFactors, 0>(acc, pipeline, first_row, steps, nullptr); });
}

/// The same, with each atom multiplied by its scales.
template <class C>
DEVICE void multiply_scaled(Accumulators<C>& acc, Pipeline<C>& pipeline, BlockScales<C>& scales, int first_row,
                            int steps) {
  using Buffers = ScaleBuffers<C>;
  constexpr int kStepFloats = Buffers::kAtomsPerStep * Buffers::kLine;
  clear(acc.fragments);
  ROLLED
  for (; steps > 0; steps -= Buffers::kSteps) {
    promote_stages<typename C::Mma, BlockFactors<C>, kStepFloats>(acc, pipeline, first_row,
                                                                  least(steps, Buffers::kSteps), scales.acquire());
    scales.release();
  }
}

}  // namespace fusemm::device
