// One warp's running softmax: its rows against the keys that it has seen so far. Scores are kept in base 2.
#pragma once

#include "kernels/attention/mask.cuh"
#include "kernels/attention/orientation.cuh"
#include "kernels/attention/query.cuh"
#include "kernels/attention/record.cuh"

namespace fusemm::device::attention {

/// A warp's rows by `Blocks` times 16 outer elements: keys for the scores, and dimensions for the weighted values.
template <class O, int Blocks>
struct Accumulators {
  float at[Blocks][O::kOctets][4];

  /// Calls `visit(sum, its row's slot, its outer position)`, with the positions of `lane`.
  DEVICE void for_each(auto visit, int lane = lane_index()) {
    UNROLL
    for (int n = 0; n < Blocks * O::kOctets * 4; ++n) {
      const int block = n / 4 / O::kOctets, i = n / 4 % O::kOctets, e = n % 4;
      visit(at[block][i][e], O::slot(i, e), 16 * block + O::outer(i, e, lane));
    }
  }

  DEVICE void fade(const float (&fading)[O::kSlots]) {
    for_each([&](float& sum, int slot, int) { sum *= fading[slot]; });
  }

  /// Into the rows' records. `order` maps an outer position below 16 to its dimension, and must be additive.
  template <class C>
  DEVICE void write(float* records, auto order) {
    // Where an accumulator goes is a part that follows from the lane plus one that is known here.
    float* const own = records + O::row(0) * kRecordFloats<C> + order(O::outer(0, 0));
    for_each([&](float sum, int slot,
                 int outer) { own[O::row(slot, 0) * kRecordFloats<C> + outer / 16 * 16 + order(outer % 16)] = sum; },
             0);
  }
};

template <class C, int KeyBlocks>
class RunningSoftmax {
  using O = typename C::Orientation;
  /// A score may pass the top by this much before the accumulators are scaled to a new one. f16 has room for such
  /// weights, and bf16 is too coarse to have its greatest weight rounded.
  static constexpr float kSlack = kSame<typename C::Half, f16> ? 3 : 0;
  static_assert(kTopExponent<C> + kSlack < 16);

 public:
  using Scores = Accumulators<O, KeyBlocks>;
  using Weights = Octet[KeyBlocks][O::kOctets];

  /// This only asks for the scales, so that they come ahead of the cache.
  DEVICE RunningSoftmax(const Problem& p, const Segment& segment)
      : soft_cap_(p.soft_cap), factors_(p.score_factors, segment) {}

  /// `first_row` is the warp's, within the tile. `gains` are from the conversion of each octet's queries.
  DEVICE void start(const Problem& p, const Segment& segment, int first_row, const float (&gains)[O::kOctets]) {
    const float scale = p.scale * factors_.product();
    UNROLL
    for (int slot = 0; slot < O::kSlots; ++slot) {
      const Row row(p, segment, C::kRows, first_row + O::row(slot));
      const float gain = O::of_row(gains, slot);
      rows_[slot] = {{p, segment, row.token, row.token}, scale * gain, kNoScore, 0};
    }
  }

  /// Turns the products with the keys from `first_key` on into the second matmul's operand. If what has been summed so
  /// far must shrink, it calls `fade` with a factor for each slot.
  DEVICE void weigh(Scores& scores, int first_key, Weights& weights, auto fade) {
    scale_and_mask(scores, first_key);
    raise_tops(scores, fade);
    scores.for_each([&](float& score, int slot, int) {
      score -= rows_[slot].top;
      score = power_of_two(kTopExponent<C> == 0 ? score : score + kTopExponent<C>);
      rows_[slot].total += score;
    });
    UNROLL
    for (int i = 0; i < KeyBlocks * O::kOctets * 2; ++i) {
      const int keys = i / 2 / O::kOctets, octet = i / 2 % O::kOctets;
      weights[keys][octet].halves[i % 2] = O::template operand<typename C::Half>(scores.at[keys], octet, i % 2);
    }
  }

  /// Into the records of the warp's rows.
  DEVICE void write_tails(float* records) const {
    UNROLL
    for (int slot = 0; slot < O::kSlots; ++slot) {
      const float2 tail{rows_[slot].top, sum_across<O::kRowLanes>(rows_[slot].total)};
      if ((lane_index() & O::kRowLanes) == 0) tail_of<C>(records + O::row(slot) * kRecordFloats<C>) = tail;
    }
  }

 private:
  struct RowState {
    Mask<C> mask;
    float factor;
    float top;
    float total;  ///< Of this thread's keys alone.
  };

  DEVICE void scale_and_mask(Scores& scores, int first_key) const {
    scores.for_each([&](float& score, int slot, int) {
      score = rounded_product(score, rows_[slot].factor);
      if (C::kCapped) score = rounded_product(coarse_tanh(score), soft_cap_);
    });
    if constexpr (KeyBlocks > 1) {
      bool sees_all = true;
      UNROLL
      for (const RowState& row : rows_) sees_all &= row.mask.has_all(first_key, 16 * KeyBlocks);
      if (__all_sync(kAllLanes, sees_all)) return;
    }
    scores.for_each([&](float& score, int slot, int key) {
      if (!rows_[slot].mask.has(first_key + key)) score = negative_infinity();
    });
  }

  /// A new top soon becomes rare, and without one nothing else is done.
  DEVICE void raise_tops(Scores& scores, auto fade) {
    float tops[O::kSlots];
    UNROLL
    for (int slot = 0; slot < O::kSlots; ++slot) tops[slot] = rows_[slot].top;
    scores.for_each([&](float score, int slot, int) { tops[slot] = fmaxf(tops[slot], score); });
    bool rises = false;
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
    fade(fading);
  }

  const float soft_cap_;
  const typename C::ScoreFactors factors_;
  RowState rows_[O::kSlots];
};

}  // namespace fusemm::device::attention
