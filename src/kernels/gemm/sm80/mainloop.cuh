// A warp's pass along K. The weights are the MMA's A operand, since only B can be as narrow as 8.
//
// With C::kPromoted the tensor cores sum runs of K, which are scaled and added in f32. Otherwise they sum all of it.
#pragma once

#include "kernels/gemm/common/stage_decoder.cuh"
#include "kernels/gemm/sm80/pipeline.cuh"

namespace fusemm::device {

/// Those of one fragment and one octet are: row 2g with tokens 2q and 2q + 1, and then row 2g + 1, where g = lane / 4
/// and q = lane % 4.
template <class C>
using WarpAccumulators = typename C::Accumulator[C::kRepeatsM][WarpPosition<C>::kOctets][4];

/// A warp's ldmatrix on SwizzledLines.
template <class Lines>
class MatrixReader {
 public:
  /// Each lane names one row and chunk.
  DEVICE MatrixReader(uint32 row, uint32 chunk) : start_(opaque(Lines::place(row, chunk))) {}

  /// So many rows and chunks further on, in lines that lie `offset` bytes into the stage.
  DEVICE void load(uint32 (&to)[4], const char* stage, int offset, int rows, int chunks) const {
    const uint32 further = Lines::place(rows, chunks);
    // Only the swizzle then takes a register, and all else is the instruction's offset.
    const uint32 swizzled = opaque(opaque(shared_address(stage) + start_) ^ (further & kSwizzleBits));
    load_matrices<false>(
        to, static_cast<const char*>(__cvta_shared_to_generic(swizzled)) + offset + (further & ~kSwizzleBits));
  }

 private:
  const uint32 start_;
};

/// Stands in for a StageDecoder, where the weights are as wide as the tokens.
template <class C, int BatchK, class Pipeline>
class StageReader {
  using Tile = typename C::A;
  static constexpr int kMmaK = 256 / C::Activation::kBits, kFragments = WarpPosition<C>::kFragments;

 public:
  using Batch = uint32[C::kRepeatsM][BatchK / kMmaK][4];

  /// A thread gets adjacent rows, as it does of packed weights.
  DEVICE StageReader(const Pipeline& pipeline, const auto&, int first_row, uint32 thread)
      : pipeline_(pipeline),
        lines_(first_row + thread / 32 * 16 + lane_index() % 8 * 2 + lane_index() / 8 % 2, lane_index() / 16),
        row_(first_row + thread / 4 * 2) {}

  DEVICE void decode(Batch& batch, int first_k, auto) const {
    UNROLL
    for (int i = 0; i < C::kRepeatsM * BatchK / kMmaK; ++i) {
      const int repeat = i % C::kRepeatsM, mma = i / C::kRepeatsM;
      lines_.load(batch[repeat][mma], pipeline_.a_tile(), repeat / kFragments * Tile::kPartBytes,
                  repeat % kFragments * 16, 2 * (first_k / kMmaK + mma));
    }
  }

  /// Rows that share a scale read the same one, so that its product with a token's is worked out once.
  DEVICE float scale(int repeat, int row, int k) const {
    using Scale = typename Tile::Scale;
    if constexpr (!Scale::kPresent) return 1;
    const int further = Scale::kRowsAlike % (16 * kFragments) == 0 ? 0 : repeat % kFragments * Scale::kFragmentBytes;
    return Scale::pair(part(repeat) + further, row_, k)[Scale::kRowsAlike % 2 == 0 ? 0 : row];
  }

  static DEVICE int sum_factor(int) { return 1; }

 private:
  DEVICE const char* part(int repeat) const { return pipeline_.a_tile() + repeat / kFragments * Tile::kPartBytes; }

  const Pipeline& pipeline_;
  const MatrixReader<typename Tile::Codes> lines_;
  const uint32 row_;
};

template <class C>
class MmaMainloop {
  using Pipeline = MultistagePipeline<C>;
  using TokenScale = typename C::B::Scale;
  static constexpr int kOctets = WarpPosition<C>::kOctets, kMmaK = 256 / C::Activation::kBits;
  /// The K that the tensor cores sum before a promotion. For FP8 it must not exceed 128 terms.
  static constexpr int kRunK = least(C::A::Scale::kSpan, C::Activation::kBits == 8 ? 128 : C::kTileK);
  /// The weights of a batch are in registers together. One that holds whole runs spares a second set of accumulators.
  static constexpr int kBatchMmas = C::kBatchMmas, kBatchK = kBatchMmas * kMmaK;
  /// So many octets take turns, which keeps MMAs on the same accumulators apart.
  static constexpr int kTogether = C::kRepeatsM >= 4 || kOctets % 2 != 0 ? 1 : 2;

  using Weights = typename C::template WeightReader<kBatchK, Pipeline>;

 public:
  DEVICE MmaMainloop(WarpAccumulators<C>& acc, Pipeline& pipeline, const auto& arguments,
                     const WarpPosition<C>& position)
      : acc_(acc),
        pipeline_(pipeline),
        weights_(pipeline, arguments, position.first_row() / kStripRows * kStripRows,
                 opaque(position.first_row() % kStripRows * 2 + lane_index())),
        tokens_(position.first_octet() * 8 + lane_index() % 8, lane_index() / 8),
        token_(position.first_octet() * 8 + lane_index() % 4 * 2) {}

  DEVICE void run(const auto& arguments) {
    clear(acc_);
    pipeline_.run(arguments, [&]() INLINED { consume<0>(); });
    scale_sums([&](int repeat) { return weights_.sum_factor(repeat); });
  }

 private:
  DEVICE void scale_sums(auto factor_of) {
    UNROLL
    for (int i = 0; i < C::kRepeatsM * kOctets * 4; ++i)
      acc_[i / 4 / kOctets][i / 4 % kOctets][i % 4] *= factor_of(i / 4 / kOctets);
  }

  /// The stage from K on. As a loop, it is too long for the compiler to unroll with some formats.
  template <int K>
  DEVICE void consume() {
    typename Weights::Batch batch;
    weights_.decode(batch, K, [&](auto factor) {
      scale_sums([=](int) { return factor; });
      return true;
    });
    UNROLL
    for (int octet = 0; octet < kOctets; octet += kTogether) {
      multiply(batch, octet, K);
      // With many accumulators, ptxas would read so far ahead that it spills. Here the next decoding still overlaps.
      if (C::kRepeatsM * kOctets >= 16 && 2 * (octet + kTogether) == kOctets) keep_order();
    }
    if constexpr (K + kBatchK < C::kTileK) consume<K + kBatchK>();
  }

  DEVICE void multiply(const typename Weights::Batch& batch, int first_octet, int first_k) {
    uint32 tokens[kTogether][kBatchMmas / 2][4];
    UNROLL
    for (int i = 0; i < kTogether * kBatchMmas / 2; ++i) {
      const int octet = i % kTogether, pair = i / kTogether;
      tokens_.load(tokens[octet][pair], pipeline_.a_tile(), C::A::kBytes, (first_octet + octet) * 8,
                   2 * first_k / kMmaK + 4 * pair);
    }
    UNROLL
    for (int i = 0; i < kBatchMmas * kTogether * C::kRepeatsM; ++i) {
      const int repeat = i % C::kRepeatsM, turn = i / C::kRepeatsM % kTogether, step = i / C::kRepeatsM / kTogether;
      const int octet = first_octet + turn, k = first_k + step * kMmaK;
      auto& sums = (C::kPromoted ? partial_ : acc_)[repeat][octet];
      if (C::kPromoted && k % kRunK == 0) clear(sums);
      const uint32* const b = tokens[turn][step / 2] + step % 2 * 2;
      if constexpr (C::kWidensFp8) {
        widened_mma<typename C::Operand, typename C::Activation>(sums, batch[repeat][step], b);
      } else {
        mma<typename C::Operand, typename C::Activation>(sums, batch[repeat][step], b);
      }
      if constexpr (C::kPromoted) {
        if ((k + kMmaK) % kRunK == 0) promote(repeat, octet, k);
      }
    }
  }

  DEVICE void promote(int repeat, int octet, int k) {
    UNROLL
    for (int i = 0; i < 4; ++i) {
      float scale = weights_.scale(repeat, i / 2, k);
      if constexpr (TokenScale::kPresent)
        scale *= TokenScale::pair(pipeline_.b_tile() + octet * TokenScale::Type::kBits, token_, k)[i % 2];
      acc_[repeat][octet][i] += partial_[repeat][octet][i] * scale;
    }
  }

  WarpAccumulators<C>& acc_;
  WarpAccumulators<C> partial_;
  Pipeline& pipeline_;
  Weights weights_;
  const MatrixReader<typename C::B::Lines> tokens_;
  const uint32 token_;  ///< The first of this thread's accumulators.
};

}  // namespace fusemm::device
