// Turns the narrow weights of the pipeline's present stage into one thread's registers of an MMA's A operand.
#pragma once

#include "kernels/gemm/common/weight_scaling.cuh"
#include "kernels/gemm/common/weight_tile.cuh"

namespace fusemm::device {

/// It works through a stage in order, `BatchK` at a time. With C::kPromoted it leaves the scales to its caller.
/// A warp has C::kRepeatsM fragments of 16 rows: adjacent ones of each part, within one strip.
template <class C, int BatchK, class Pipeline>
class StageDecoder {
  using Tile = typename C::A;
  using Scale = typename Tile::Scale;
  using Zero = typename Tile::Zero;
  using Offset = typename Tile::Offset;
  using Weights = typename Tile::Weights;
  using Decoder = typename Weights::Decoder;
  using Codes = typename Tile::Codes;
  using Activation = typename C::Activation;
  static constexpr int kFragments = C::kRepeatsM / Tile::kParts;

  static constexpr int kRegistersPerWord = Activation::kBits / Decoder::kBits, kWordsPerMma = 4 / kRegistersPerWord;
  static_assert(kRegistersPerWord == 2 || kRegistersPerWord == 4, "a word has one or two registers for each row");
  static constexpr int kWordK = 64 / Decoder::kBits, kUnitK = Codes::kUnitK, kMmaK = kWordsPerMma * kWordK;
  static constexpr int kBatchMmas = BatchK / kMmaK;
  static constexpr bool kDecoderTakesZero = Weights::kDecoderTakesZero;
  /// Other zero points are subtracted after it. A rounding of one would shift its whole group, so the rest follows.
  static constexpr int kZeroTerms = kDecoderTakesZero                                                  ? 0
                                    : Zero::Type::kBits <= 8 || kSame<typename Zero::Type, Activation> ? 1
                                                                                                       : 2;
  static_assert(Scale::kSpan % kMmaK == 0, "one MMA has one scale");
  static constexpr bool kScalesWeights = !C::kPromoted && (Scale::kPresent || Offset::kPresent);
  static constexpr bool kHasTable = requires(Decoder decoder) { decoder.gain; };

  using Scaling = typename Weights::Scaling;
  /// Four threads have the same rows. With small groups, each prepares the scales of one in four for all.
  static constexpr int kSharers = Scale::kGroups % 4 == 0 ? 4 : 1, kReadK = kSharers * Scale::kSpan;
  static constexpr bool kCapsScales = kScalesWeights && requires { Scaling::kCap; };
  static constexpr bool kScalesMasked = kScalesWeights && requires { &Scaling::apply_to_masked; };

 public:
  using Batch = uint32[C::kRepeatsM][kBatchMmas][4];

  /// `first_row` and `thread` are as code_layouts.cuh has them.
  DEVICE StageDecoder(const Pipeline& pipeline, const auto& arguments, int first_row, uint32 thread)
      : pipeline_(pipeline), codes_(first_row, thread), row_(pinned(first_row / 2 + thread / 4) * 2) {
    if constexpr (kHasTable) read_tables(arguments);
  }

  /// Scales out of the usual range make it drop its gain, if `rescale_sums(factor)` says that the sums so far follow.
  DEVICE void decode(Batch& batch, int first_k, auto rescale_sums) {
    UNROLL
    for (int repeat = 0; repeat < C::kRepeatsM; ++repeat) {
      UNROLL
      for (int w = 0; w < BatchK / kWordK; ++w) {
        const int k = first_k + w * kWordK;
        read_group(repeat, k);
        if constexpr (kScalesWeights) read_scales(repeat, k);
        // Codes are read a unit ahead, which hides the latency of shared memory.
        const int unit = k / kUnitK;
        if (k == 0) read_codes(repeat, 0);
        if (k % kUnitK == 0 && k + kUnitK < C::kTileK) read_codes(repeat, unit + 1);
        UNROLL
        for (int r = 0; r < kRegistersPerWord; ++r) {
          const WordSide at = codes_.word(units_[repeat][unit % 2], k % kUnitK / kWordK, r % 2);
          batch[repeat][w / kWordsPerMma][w % kWordsPerMma * 2 + r] = decode_register(repeat, r, at);
        }
      }
    }
    if constexpr (kCapsScales) {
      if (__builtin_expect(__any_sync(kAllLanes, is_capped_), 0)) scale_by_rest(batch, first_k);
      if ((first_k + BatchK) % kReadK == 0) is_capped_ = false;
    }
    if constexpr (kScalesMasked) {
      if (__builtin_expect(__any_sync(kAllLanes, misfit_ != 0), 0)) {
        if (rescale_sums(sum_factor_)) sum_factor_ = 1;
        decode_in_two_steps(batch, first_k);
      }
    }
  }

  DEVICE float scale(int repeat, int row, int k) const { return value_of<Scale>(repeat, row, k, 1); }

  /// Undoes the gain that is left in the weights, and so in their sums.
  DEVICE float sum_factor(int repeat) const { return kScalesWeights ? sum_factor_ : inverse_gain(repeat); }

 private:
  /// A word's `r`-th.
  DEVICE uint32 decode_register(int repeat, int r, WordSide at) const {
    const Row& row = rows_[repeat][r % 2];
    if constexpr (kScalesMasked) {
      return scalings_[repeat].apply_to_masked(Decoder::masked(at.word, at.side, r / 2), at.side, r % 2);
    } else {
      uint32 weights = row.decoder.decode(at.word, at.side, r / 2);
      UNROLL
      for (int term = 0; term < kZeroTerms; ++term)
        weights = fma_pairs<Activation>(weights, twice_power<Activation>(1), row.minus_zero[term]);
      if constexpr (kScalesWeights) weights = scalings_[repeat].apply(weights, r % 2, row.offset);
      return weights;
    }
  }

  DEVICE void decode_in_two_steps(Batch& batch, int first_k) const {
    __syncwarp();  // So that the codes are read again. Otherwise the usual path keeps them in registers, and spills.
    const float gain_left = sum_factor_ == 1 ? 1 : Scaling::kGain;
    Decoder decoder;
    decoder.set_zero(Weights::kConstantZero);
    UNROLL
    for (int i = 0; i < C::kRepeatsM * BatchK / kWordK * kRegistersPerWord; ++i) {
      const int r = i % kRegistersPerWord, w = i / kRegistersPerWord % (BatchK / kWordK);
      const int repeat = i / kRegistersPerWord / (BatchK / kWordK), k = first_k + w * kWordK;
      const WordSide at = codes_.word(unit_at(repeat, k / kUnitK), k % kUnitK / kWordK, r % 2);
      const auto scaling =
          OneFactor<Activation>::of(scales_at(repeat, own_k<Scale>(k)), inverse_gain(repeat) * gain_left);
      batch[repeat][w / kWordsPerMma][w % kWordsPerMma * 2 + r] =
          scaling.apply(decoder.decode(at.word, at.side, r / 2), r % 2, 0x80008000);
    }
  }

  DEVICE void read_tables(const auto& arguments) {
    UNROLL
    for (int part = 0; part < Tile::kParts; ++part) {
      Decoder decoder;
      decoder.set_table([&](int i) { return Weights::table(arguments, part, i); });
      UNROLL
      for (int row = 0; row < 2 * kFragments; ++row) rows_[part * kFragments + row / 2][row % 2].decoder = decoder;
    }
  }

  DEVICE float gain(int repeat) const {
    if constexpr (kHasTable) {
      return rows_[repeat][0].decoder.gain;
    } else {
      return Decoder::kGain;
    }
  }

  DEVICE float inverse_gain(int repeat) const {
    if constexpr (kHasTable) {
      return rows_[repeat][0].decoder.inverse_gain;
    } else {
      return 1 / Decoder::kGain;
    }
  }

  DEVICE void scale_by_rest(Batch& batch, int first_k) const {
    UNROLL
    for (int i = 0; i < C::kRepeatsM * kBatchMmas * 4; ++i) {
      const int repeat = i / 4 / kBatchMmas, mma = i / 4 % kBatchMmas;
      uint32& weights = batch[repeat][mma][i % 4];
      weights = multiply_pairs<Activation>(
          weights, Scaling::rest_of(scales_at(repeat, own_k<Scale>(first_k + mma * kMmaK))[i % 2]));
    }
  }

  DEVICE const char* part(int repeat) const { return pipeline_.a_tile() + repeat / kFragments * Tile::kPartBytes; }

  template <class Section>
  DEVICE auto pair_of(int repeat, int k) const {
    return Section::pair(part(repeat) + repeat % kFragments * Section::kFragmentBytes, row_, k);
  }

  DEVICE auto unit_at(int repeat, int unit) const {
    return codes_.read(part(repeat) + repeat % kFragments * Codes::kFragmentBytes, unit);
  }

  DEVICE void read_codes(int repeat, int unit) { units_[repeat][unit % 2] = unit_at(repeat, unit); }

  /// Takes up the zero points and offsets, if they change at `k`.
  DEVICE void read_group(int repeat, int k) {
    UNROLL
    for (int i = 0; i < 2; ++i) {
      Row& row = rows_[repeat][i];
      if (k % kPeriod<Zero> == 0) {
        const auto zero = value_of<Zero>(repeat, i, k, 0);
        if constexpr (requires { row.decoder.set_zero(0); }) {
          row.decoder.set_zero(Weights::kConstantZero + (kDecoderTakesZero ? static_cast<int>(zero) : 0));
        }
        const float minus_zero = zero * -gain(repeat);
        row.minus_zero[0] = twice<Activation>(minus_zero);
        row.minus_zero[1] = twice<Activation>(minus_zero - Activation::decode(row.minus_zero[0]));
      }
      if (kScalesWeights && k % kPeriod<Offset> == 0)
        row.offset = twice<Activation>(value_of<Offset>(repeat, i, k, -0.F));
    }
  }

  DEVICE void read_scales(int repeat, int k) {
    if (k % kReadK == 0) {
      const auto scales = scales_at(repeat, k + threadIdx.x % kSharers * Scale::kSpan);
      own_scalings_[repeat] = Scaling::of(scales, inverse_gain(repeat));
      if constexpr (kCapsScales) is_capped_ |= Scaling::is_capped(scales);
      if constexpr (kScalesMasked) misfit_ |= own_scalings_[repeat].misfit();
    }
    if (k % kPeriod<Scale> != 0) return;
    scalings_[repeat] = own_scalings_[repeat];
    UNROLL
    for (uint32& factor : scalings_[repeat].factors) {
      if (kSharers > 1) factor = __shfl_sync(kAllLanes, factor, own_k<Scale>(k) / Scale::kSpan % kSharers, kSharers);
    }
  }

  /// Where tokens are reordered, a thread has eight adjacent codes of every 32, and so one group of 16 for two MMAs.
  template <class Section>
  static constexpr int kPeriod = Codes::kReordersTokens ? greatest(Section::kSpan, 32) : Section::kSpan;

  /// A place in the group that this thread's codes of the MMA at `k` belong to.
  template <class Section>
  static DEVICE int own_k(int k) {
    return kPeriod<Section> == Section::kSpan ? k : k / 32 * 32 + threadIdx.x % 4 / 2 * 16;
  }

  template <class Section>
  DEVICE auto value_of(int repeat, int i, int k, float otherwise) const {
    if constexpr (Section::kPresent) {
      return pair_of<Section>(repeat, own_k<Section>(k))[i];
    } else {
      return otherwise;
    }
  }

  DEVICE auto scales_at(int repeat, int k) const {
    if constexpr (Scale::kPresent) {
      return pair_of<Scale>(repeat, k);
    } else {
      constexpr float kOnes[] = {1, 1};
      return Run<f32, 2>::of(kOnes);
    }
  }

  /// What decoding one of this thread's rows needs. The words hold a 16-bit number twice.
  struct Row {
    Decoder decoder;
    uint32 minus_zero[2], offset;
  };

  const Pipeline& pipeline_;
  const Codes codes_;
  const int row_;  ///< This thread's first, within a part. Its second is the next.
  Row rows_[C::kRepeatsM][2];
  Scaling own_scalings_[C::kRepeatsM], scalings_[C::kRepeatsM];
  bool is_capped_ = false;
  uint32 misfit_ = 0;
  float sum_factor_ = 1 / Scaling::kGain;  ///< Of scaled weights.
  typename Codes::Unit units_[C::kRepeatsM][2];
};

}  // namespace fusemm::device
