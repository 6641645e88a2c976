// One warp's running softmax: its rows against the keys that it has seen so far. Scores are kept in base 2.
#pragma once

#include "kernels/attention/orientation.cuh"
#include "kernels/common/maxima.cuh"

namespace fusemm::device::attention {

inline constexpr float kLog2E = 1.44269504F;
/// Finite, so that a row without keys has weights of 0 and not NaN.
inline constexpr float kNoScore = -3.4028234e38F;
/// A row's top score weighs 2 to this power, which keeps small weights out of f16's subnormals.
inline constexpr float kTopExponent = 12;

DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <class C>
class RunningSoftmax {
  using O = typename C::Orientation;
  using Half = typename C::Half;
  using Pipeline = CachePipeline<C>;
  using Accumulators = float[O::kOctets][4];
  static constexpr int kDimensionBlocks = C::kHeadSize / 16;
  static constexpr int kKeyBlocks = O::kWarpsShareKeys ? C::kKeys / 16 : 1;
  /// A lone tile of scores is summed in two halves, so that its instructions need not wait for one another.
  static constexpr int kChains = kKeyBlocks * O::kOctets == 1 ? 2 : 1;
  /// A score may pass the top by this much before the accumulators are scaled to a new one. f16 has room for such
  /// weights, and bf16 is too coarse to have its greatest weight rounded.
  static constexpr float kSlack = kSame<Half, f16> ? 3 : 0;
  static_assert(kTopExponent + kSlack < 16);

 public:
  /// `first_row` is the warp's, within the tile. This only asks for the queries, so that they come ahead of the cache.
  DEVICE RunningSoftmax(const Problem& p, const Segment& segment, int first_row)
      : soft_cap_(p.soft_cap), factors_(p.score_factors, segment) {
    UNROLL
    for (int i = 0; i < O::kOctets; ++i) {
      read_query(p, segment, Row(p, segment, C::kRows, first_row + 8 * i + lane_index() / 4), i);
    }
  }

  /// Called once before `add`, with the constructor's arguments.
  DEVICE void start(const Problem& p, const Segment& segment, int first_row) {
    const float scale = p.scale * factors_.product();
    float undo[O::kOctets];
    UNROLL
    for (int i = 0; i < O::kOctets; ++i) undo[i] = convert_query(i);
    UNROLL
    for (int slot = 0; slot < O::kSlots; ++slot) {
      const Row row(p, segment, C::kRows, first_row + O::row(slot));
      const int end = greatest(segment.length - (p.tokens - 1 - row.token), 0);
      const int begin = greatest(end - p.window, 0);
      const float factor = scale * __shfl_sync(kAllLanes, undo[slot * O::kOctets / O::kSlots], O::row(slot) % 8 * 4);
      rows_[slot] = {begin, static_cast<uint32>(greatest(least(end, segment.end) - begin, 0)), factor, kNoScore, 0};
    }
  }

  /// Takes in the keys of a stage, the first of which is `first_key`.
  DEVICE void add(const Pipeline& pipeline, int stage, int first_key) {
    Accumulators chains[kChains][kKeyBlocks]{};
    for_each_fragment(
        [&](int keys, int index, Fragment(&fragments)[Pipeline::kFragments]) {
          pipeline.read_keys(fragments, stage, 16 * keys, index);
        },
        [&](int keys, int dimensions, const Fragment& fragment) {
          O::template multiply<Half>(chains[dimensions % kChains][keys], fragment, query_[dimensions]);
        });
    Accumulators(&scores)[kKeyBlocks] = chains[0];
    if constexpr (kChains == 2) {
      UNROLL
      for (int e = 0; e < 4; ++e) scores[0][0][e] += chains[1][0][0][e];
    }

    raise_tops(scores, first_key);
    for_each_score(scores, [&](float& score, int slot, int) {
      score = power_of_two(score - rows_[slot].top + kTopExponent);
      rows_[slot].total += score;
    });
    Octet weights[kKeyBlocks][O::kOctets];
    UNROLL
    for (int i = 0; i < kKeyBlocks * O::kOctets * 2; ++i) {
      const int keys = i / 2 / O::kOctets, octet = i / 2 % O::kOctets;
      weights[keys][octet].halves[i % 2] = O::template operand<Half>(scores[keys], octet, i % 2);
    }

    for_each_fragment(
        [&](int keys, int index, Fragment(&fragments)[Pipeline::kFragments]) {
          pipeline.read_values(fragments, stage, 16 * keys, index);
        },
        [&](int keys, int dimensions, const Fragment& fragment) {
          O::template multiply<Half>(acc_[dimensions], fragment, weights[keys]);
        });
  }

  /// Writes a record for each of the warp's rows.
  DEVICE void write(float* records) const {
    constexpr int kPitch = C::kHeadSize + kRecordExtra;
    // Where an accumulator goes is a part that follows from the lane plus one that is known here.
    float* const own = records + O::row(0) * kPitch + Pipeline::value_dimension(O::outer(0, 0));
    UNROLL
    for (int n = 0; n < kDimensionBlocks * O::kOctets * 4; ++n) {
      const int block = n / 4 / O::kOctets, i = n / 4 % O::kOctets, e = n % 4;
      own[O::row(O::slot(i, e), 0) * kPitch + 16 * block + Pipeline::value_dimension(O::outer(i, e, 0))] =
          acc_[block][i][e];
    }
    UNROLL
    for (int slot = 0; slot < O::kSlots; ++slot) {
      const float2 tail{rows_[slot].top, sum_across<O::kRowLanes>(rows_[slot].total)};
      if ((lane_index() & O::kRowLanes) == 0)
        *reinterpret_cast<float2*>(records + O::row(slot) * kPitch + C::kHeadSize) = tail;
    }
  }

 private:
  struct RowState {
    int begin;
    uint32 visible;  ///< Keys from `begin` on.
    float factor;
    float top;
    float total;  ///< Of this thread's keys alone.
  };

  /// As it lies in memory, so that nothing here waits for a load.
  DEVICE void read_query(const Problem& p, const Segment& segment, const Row& row, int octet) {
    using Bits = typename C::Query::Bits;
    const char* line = address_in(p.query, segment.request, row.token, row.head);
    UNROLL
    for (int i = 0; i < 2 * kDimensionBlocks; ++i) {
      const int dimension = i / 2 * 16 + Pipeline::key_dimension(i % 2);
      const auto element = [&](int n) {
        return *reinterpret_cast<const Bits*>(line + (dimension + n) * p.query.strides[3]);
      };
      query_[i / 2][octet].halves[i % 2] = C::kQueryInPairs ? Run<typename C::Query, 2>::load(line, dimension).word[0]
                                                            : element(0) | element(1) << C::Query::kBits;
    }
  }

  /// Returns what the scores must be multiplied by. f16 lacks bf16's range, so such a row is first brought into it.
  DEVICE float convert_query(int octet) {
    using Query = typename C::Query;
    if constexpr (kSame<Query, Half>) return 1;
    int shift = 0;
    if constexpr (kSame<Query, bf16>) {
      uint32 exponents = 0;
      UNROLL
      for (int i = 0; i < 2 * kDimensionBlocks; ++i)
        exponents = __vmaxu2(exponents, query_[i / 2][octet].halves[i % 2] & 0x7f807f80);
      const float largest = maximum_across<0b11>(fmaxf(bf16::decode(exponents), bf16::decode(exponents >> 16)));
      shift = greatest(__float_as_int(largest) >> 23, 15) - 127 - 14;
    }
    const float gain = __int_as_float((127 - shift) << 23);
    UNROLL
    for (int i = 0; i < 2 * kDimensionBlocks; ++i) {
      uint32& word = query_[i / 2][octet].halves[i % 2];
      word = Half::encode_pair(Query::decode(word) * gain, Query::decode(word >> Query::kBits) * gain);
    }
    return __int_as_float((127 + shift) << 23);
  }

  static DEVICE void for_each_fragment(auto read, auto use) {
    UNROLL
    for (int index = 0; index < kDimensionBlocks / Pipeline::kFragments; ++index) {
      UNROLL
      for (int keys = 0; keys < kKeyBlocks; ++keys) {
        Fragment fragments[Pipeline::kFragments];
        read(keys, index, fragments);
        UNROLL
        for (int i = 0; i < Pipeline::kFragments; ++i) use(keys, index * Pipeline::kFragments + i, fragments[i]);
      }
    }
  }

  /// Calls `visit(sum, its row's slot, its outer position)`.
  template <int Blocks>
  DEVICE void for_each_score(Accumulators (&acc)[Blocks], auto visit) {
    UNROLL
    for (int n = 0; n < Blocks * O::kOctets * 4; ++n) {
      const int block = n / 4 / O::kOctets, i = n / 4 % O::kOctets, e = n % 4;
      visit(acc[block][i][e], O::slot(i, e), 16 * block + O::outer(i, e));
    }
  }

  /// Scales and masks the scores. A new top soon becomes rare, and without one nothing else is done.
  DEVICE void raise_tops(Accumulators (&scores)[kKeyBlocks], int first_key) {
    float tops[O::kSlots];
    UNROLL
    for (int slot = 0; slot < O::kSlots; ++slot) tops[slot] = rows_[slot].top;
    bool rises = false;
    for_each_score(scores, [&](float& score, int slot, int key) {
      const RowState& row = rows_[slot];
      score *= row.factor;
      if (C::kCapped) score = coarse_tanh(score) * soft_cap_;
      if (static_cast<uint32>(first_key + key - row.begin) >= row.visible) score = negative_infinity();
      tops[slot] = fmaxf(tops[slot], score);
    });
    UNROLL
    for (int slot = 0; slot < O::kSlots; ++slot) rises |= tops[slot] - rows_[slot].top > kSlack;
    if (!__any_sync(kAllLanes, rises)) return;

    float fading[O::kSlots];
    UNROLL
    for (int slot = 0; slot < O::kSlots; ++slot) {
      const float top = maximum_across<O::kRowLanes>(tops[slot]);
      fading[slot] = power_of_two(rows_[slot].top - top);
      rows_[slot].top = top;
      rows_[slot].total *= fading[slot];
    }
    UNROLL
    for (int n = 0; n < kDimensionBlocks * O::kOctets * 4; ++n) {
      acc_[n / 4 / O::kOctets][n / 4 % O::kOctets][n % 4] *= fading[O::slot(n / 4 % O::kOctets, n % 4)];
    }
  }

  const float soft_cap_;
  const typename C::ScoreFactors factors_;
  RowState rows_[O::kSlots];
  Octet query_[kDimensionBlocks][O::kOctets];
  Accumulators acc_[kDimensionBlocks]{};
};

}  // namespace fusemm::device::attention
