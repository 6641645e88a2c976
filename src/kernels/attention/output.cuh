// Runs the generated epilogue (kernels/common/epilogue.cuh) on finished rows. Its accumulators are the weighted mean of
// the values and the log-sum-exp.
#pragma once

#include "kernels/attention/record.cuh"
#include "kernels/attention/segment.cuh"
#include "kernels/common/epilogue.cuh"

namespace fusemm::device::attention {

template <class C>
class Output {
  using E = typename C::Epilogue;

 public:
  using RowValues = typename E::Row[C::kRows];

  /// Asks for the values that are the same along a row, such as a scale, so that they come ahead of the cache.
  DEVICE Output(const Problem& p, const typename E::Arguments& arguments, const Segment& segment, RowValues& rows)
      : p_(p),
        arguments_(arguments),
        segment_(segment),
        rows_(rows),
        own_(E::row(arguments, segment.tokens.batch, row_in_result(threadIdx.x % C::kRows))) {}

  /// Called by all threads, with a barrier before any `finish`.
  DEVICE void share_row_values() const {
    if (threadIdx.x < C::kRows) rows_[threadIdx.x] = own_;
  }

  /// What can be known of a part before it is there.
  struct Place {
    Line<C> line;
    int row;  ///< In the result.
    typename E::Row row_values;
  };

  DEVICE Place place_of(const Line<C>& line) const { return {line, row_in_result(line.row), rows_[line.row]}; }

  DEVICE void finish(const Part& part, const Line<C>& line) const { finish(part, place_of(line)); }

  DEVICE void finish(const Part& part, const Place& place) const {
    const auto& [line, row, row_values] = place;
    const Span<4> span{segment_.tokens.batch, row, line.dimension, C::kValueSize, line.exists, true};
    const float total = part.tail.y, inverse = quick_divide(1, total);
    const float log_sum_exp = (part.tail.x + (__log2f(total) - kTopExponent<C>)) * (1 / kLog2E);
    const float sums[4]{part.sums.x, part.sums.y, part.sums.z, part.sums.w};
    float accumulators[E::kInputs][4];
    typename E::Column columns[4];
    UNROLL
    for (int i = 0; i < 4; ++i) {
      columns[i] = E::column(arguments_, span.batch, span.column(i));
      const float mean = total == 0 ? 0 : sums[i] * inverse;
      UNROLL
      for (int n = 0; n < E::kInputs; ++n) accumulators[n][i] = E::input(n).part == 0 ? mean : log_sum_exp;
    }
    float blocks[greatest(E::kBlocks, 1)];
    if constexpr (E::kBlocks > 0) {
      static_assert(E::kReach == 4 * Line<C>::kLanes);
      UNROLL
      for (float& block : blocks) block = negative_infinity();
      E::measure(arguments_, span, row_values, columns, accumulators, blocks);
      UNROLL
      for (float& block : blocks) block = maximum_across<31>(block);
    }
    E::apply(arguments_, span, row_values, columns, accumulators, blocks, static_cast<float*>(nullptr), nullptr);
  }

  /// Packed tokens of no request see no key. Each request sees to those after it.
  DEVICE void finish_spare_tokens() const {
    if (block_of<C>(segment_) != segment_.first_block || segment_.row_tile != 0) return;
    if (segment_.request == 0) finish_empty(0, segment_.tokens.first);
    finish_empty(segment_.tokens.first + segment_.tokens.count, segment_.tokens.next);
  }

 private:
  DEVICE int row_in_result(int token, int head) const { return token * p_.kv_heads * p_.group.value + head; }

  DEVICE int row_in_result(int index) const {
    const Row row(p_, segment_, C::kRows, index);
    return row_in_result(greatest(segment_.tokens.first + row.token, 0), row.head);
  }

  DEVICE void finish_empty(int first_token, int end_token) const {
    const int group = p_.group.value;
    ROLLED
    for (int token = first_token; token < end_token; ++token) {
      ROLLED
      for (int index = Line<C>::own(); index < group * Line<C>::kPerRow; index += Line<C>::kAtOnce) {
        const Line<C> line(index);
        const int row = row_in_result(token, segment_.kv_head * group + line.row);
        finish({}, Place{line, row, E::row(arguments_, 0, row)});
      }
    }
  }

  const Problem& p_;
  const typename E::Arguments& arguments_;
  const Segment& segment_;
  RowValues& rows_;
  const typename E::Row own_;
};

}  // namespace fusemm::device::attention
