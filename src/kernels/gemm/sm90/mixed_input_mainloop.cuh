// A consumer warpgroup's pass along K, with weights that are narrower than the activations. They are the A operand,
// and stage_decoder.cuh widens them in registers, one batch of instructions ahead of the tensor cores.
//
// With C::kPromoted the codes are multiplied as they are and each group's partial sums are scaled, which is exact, and
// less work when tokens are few. Otherwise the weights are scaled and the accumulators chained.
#pragma once

#include "kernels/gemm/common/stage_decoder.cuh"
#include "kernels/gemm/sm90/dense_mainloop.cuh"
#include "kernels/gemm/sm90/mixed_input_loader.cuh"

namespace fusemm::device {

template <class C>
class MixedInputMainloop {
  static constexpr int kActivationBits = C::Activation::kBits, kWgmmaK = 256 / kActivationBits;
  /// The K over which the tensor cores sum before a promotion. For FP8 it must not exceed 128 terms.
  static constexpr int kRunK = least(C::A::Scale::kSpan, kActivationBits == 8 ? 128 : C::kTileK);
  /// Where the partial sums of a wide tile would not fit beside its accumulators, they come in pieces of its tokens.
  static constexpr int kPieces = Accumulators<C>::kRepeatsN;
  static constexpr int kBatchK = kPieces > 1 ? kRunK
                                             : least(least(C::kMmasInFlight / C::kRepeatsM * kWgmmaK, C::kTileK / 2),
                                                     C::kPromoted ? kRunK : C::kTileK);
  static constexpr int kBatchMmas = kBatchK / kWgmmaK;
  /// Wide runs last long enough to hide the decoding of the next. After narrow ones it goes faster among the additions.
  static constexpr bool kDecodesAhead = C::kRepeatsM * C::kWgmmaN > 64;

  using Decoding = StageDecoder<C, kBatchK, Pipeline<C>>;
  using Batch = typename Decoding::Batch;

 public:
  static DEVICE void run(Accumulators<C>& acc, Pipeline<C>& pipeline, const auto& arguments, int first_row, int steps) {
    MixedInputMainloop loop(acc, pipeline, arguments, first_row);
    clear(acc.fragments);
    if constexpr (kPieces > 1) {
      loop.multiply_in_pieces(steps);
    } else {
      loop.multiply(steps);
    }
    loop.remove_gain();
  }

 private:
  DEVICE MixedInputMainloop(Accumulators<C>& acc, Pipeline<C>& pipeline, const auto& arguments, int first_row)
      : acc_(acc), pipeline_(pipeline), weights_(pipeline, arguments, first_row, threadIdx.x % kWarpgroup) {}

  DEVICE void multiply(int steps) {
    auto& target = C::kPromoted ? partial_ : acc_;
    clear(partial_.fragments);
    clear(run_scales_);
    Batch batches[2];
    int previous = 0;
    ROLLED
    for (int step = 0; step < steps; ++step, pipeline_.advance()) {
      pipeline_.wait_until_full();
      UNROLL
      for (int k = 0; k < C::kTileK; k += kBatchK) {
        Batch& batch = batches[k / kBatchK % 2];
        // Later sums are in flight, and only a whole warpgroup may wait for them.
        weights_.decode(batch, k, [&](float) { return step == 0 && k == 0; });
        fence_operand(batch);
        const bool starts_run = C::kPromoted && k % kRunK == 0;
        const bool frees_previous = k == 0 && step > 0;
        if (starts_run) {
          if (kDecodesAhead) keep_order();
          wgmma_wait<0>();
          if (frees_previous) pipeline_.release(previous);
          promote();
          read_run_scales(k);
        }
        wgmma_fence();
        UNROLL
        for (int i = 0; i < kBatchMmas; ++i) {
          const uint64 b = C::B::descriptor(pipeline_.b_origin(), 0, k / kWgmmaK + i);
          UNROLL
          for (int repeat = 0; repeat < C::kRepeatsM; ++repeat) {
            C::Mma::issue(target.fragments[repeat][0], batch[repeat][i], b, !starts_run || i > 0);
          }
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (frees_previous && !C::kPromoted) pipeline_.release(previous);
      }
      previous = pipeline_.stage();
    }
    wgmma_wait<0>();
    if constexpr (C::kPromoted) promote();
    fence_operand(acc_.fragments);
    pipeline_.release(previous);
  }

  /// All pieces share a run's decoded weights, and each is promoted while the tensor cores do the next.
  DEVICE void multiply_in_pieces(int steps) {
    static_assert(C::kPromoted && C::kRepeatsM == 1 && kRunK == C::kTileK);
    typename Accumulators<C>::Fragment partial[2];
    const auto promote_piece = [&](int piece) {
      fence_operand(partial[piece % 2]);
      add_scaled(0, piece, partial[piece % 2]);
      fence_operand(acc_.fragments[0][piece]);
    };
    ROLLED
    for (; steps > 0; --steps, pipeline_.advance()) {
      pipeline_.wait_until_full();
      Batch batch;
      weights_.decode(batch, 0, nullptr);
      read_run_scales(0);
      fence_operand(batch);
      UNROLL
      for (int piece = 0; piece < kPieces; ++piece) {
        fence_operand(partial[piece % 2]);
        wgmma_fence();
        UNROLL
        for (int i = 0; i < kBatchMmas; ++i) {
          const uint64 b = C::B::descriptor(pipeline_.b_origin(), piece * C::kWgmmaN, i);
          C::Mma::issue(partial[piece % 2], batch[0][i], b, i > 0);
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (piece > 0) promote_piece(piece - 1);
      }
      wgmma_wait<0>();
      pipeline_.release(pipeline_.stage());
      promote_piece(kPieces - 1);
    }
  }

  DEVICE void read_run_scales(int k) {
    UNROLL
    for (int i = 0; i < 2 * C::kRepeatsM; ++i) run_scales_[i / 2][i % 2] = weights_.scale(i / 2, i % 2, k);
  }

  /// Adds the run that the tensor cores have finished.
  DEVICE void promote() {
    fence_operand(partial_.fragments);
    UNROLL
    for (int repeat = 0; repeat < C::kRepeatsM; ++repeat) add_scaled(repeat, 0, partial_.fragments[repeat][0]);
    fence_operand(acc_.fragments);
    fence_operand(partial_.fragments);
  }

  DEVICE void add_scaled(int repeat, int piece, const typename Accumulators<C>::Fragment& partial) {
    UNROLL
    for (int i = 0; i < C::kWgmmaN / 2; ++i)
      acc_.fragments[repeat][piece][i] += partial[i] * run_scales_[repeat][i / 2 % 2];
  }

  DEVICE void remove_gain() {
    UNROLL
    for (int repeat = 0; repeat < C::kRepeatsM; ++repeat) {
      UNROLL
      for (int i = 0; i < C::kMmaN / 2; ++i) acc_.at(repeat, i) *= weights_.sum_factor(repeat);
    }
  }

  Accumulators<C>& acc_;
  Pipeline<C>& pipeline_;
  Decoding weights_;
  Accumulators<C> partial_;
  float run_scales_[C::kRepeatsM][2];
};

}  // namespace fusemm::device
