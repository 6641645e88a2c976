// A row of the query, on its way from memory to the tensor cores.
#pragma once

#include "kernels/attention/segment.cuh"
#include "kernels/common/maxima.cuh"

namespace fusemm::device::attention {

/// A thread's pairs of adjacent elements. Four adjacent lanes hold the row.
template <class C, int Pairs>
struct QueryRow {
  using Query = typename C::Query;

  uint32 pairs[Pairs];

  /// Takes runs of `Count` elements, the i-th from `dimension_of(i)`. They stay as they lie in memory, so that nothing
  /// here waits for a load.
  template <int Count>
  DEVICE void load(const Problem& p, const Segment& segment, int index, auto dimension_of) {
    const Row row(p, segment, C::kRows, index);
    const char* line =
        address_in(p.query, segment.tokens.batch, greatest(segment.tokens.first + row.token, 0), row.head);
    const auto element = [&](int dimension) {
      return *reinterpret_cast<const typename Query::Bits*>(line + dimension * p.query.strides[3]);
    };
    UNROLL
    for (int i = 0; i < Pairs; i += Count / 2) {
      const int first = dimension_of(i / (Count / 2));
      if constexpr (C::kQueryRun >= Count) {
        const auto run = Run<Query, Count>::load(line, first);
        UNROLL
        for (int n = 0; n < Count / 2; ++n) pairs[i + n] = run.word[n * Query::kBits / 16] >> 2 * n * Query::kBits % 32;
      } else {
        UNROLL
        for (int n = 0; n < Count / 2; ++n)
          pairs[i + n] = element(first + 2 * n) | element(first + 2 * n + 1) << Query::kBits;
      }
    }
  }

  /// To C::Half. Returns what the scores must be multiplied by: f16 lacks bf16's range, so such a row is first brought
  /// into it.
  DEVICE float convert() {
    if constexpr (kSame<Query, typename C::Half>) return 1;
    int shift = 0;
    if constexpr (kSame<Query, bf16>) {
      uint32 exponents = 0;
      UNROLL
      for (const uint32 pair : pairs) exponents = __vmaxu2(exponents, pair & 0x7f807f80);
      const float largest = maximum_across<0b11>(fmaxf(bf16::decode(exponents), bf16::decode(exponents >> 16)));
      shift = greatest(__float_as_int(largest) >> 23, 15) - 127 - 14;
    }
    const float gain = __int_as_float((127 - shift) << 23);
    UNROLL
    for (uint32& pair : pairs)
      pair = C::Half::encode_pair(Query::decode(pair) * gain, Query::decode(pair >> Query::kBits) * gain);
    return __int_as_float((127 + shift) << 23);
  }
};

/// A segment's scales, which have these formats. They stay as loaded, so that only their use waits for them.
template <class... Formats>
struct Factors {
  DEVICE Factors(const View*, const Segment&) {}
  DEVICE float product() const { return 1; }
};

template <class First, class... Others>
struct Factors<First, Others...> {
  Run<First, 1> first;
  Factors<Others...> others;

  DEVICE Factors(const View* views, const Segment& segment)
      : first(Run<First, 1>::load(address_in(views[0], segment.request, segment.kv_head), 0)),
        others(views + 1, segment) {}

  DEVICE float product() const { return first[0] * others.product(); }
};

}  // namespace fusemm::device::attention
