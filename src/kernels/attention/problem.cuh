// What the host tells an attention kernel at launch. Plain C++: the host includes this too.
#pragma once

#include "kernels/common/divisor.cuh"

namespace fusemm::device::attention {

inline constexpr int kMostFactors = 4;

/// A row's part of the softmax is its weighted sum of values, then its top score, its total weight and padding.
inline constexpr int kRecordExtra = 4;
/// One block merges a sequence's records if they take no more than this. It reads them in the time that several would
/// wait for one another.
inline constexpr int kLoneMergeBytes = 40 << 10;

struct View {
  char* data;            ///< Null if there is no such tensor.
  long long strides[4];  ///< In bytes.
};

struct Problem {
  View query;                                      ///< Request, token, head, dimension.
  View keys, values;                               ///< Page, key, KV head.
  View lengths, starts, query_starts, page_table;  ///< Request, position.
  View score_factors[kMostFactors];                ///< Request, KV head.
  float* records;                                  ///< Two tiles of them for each block, or one for each piece.
  unsigned* arrivals;                              ///< One counter for each block, or in pieces each sequence.
  unsigned long long cache_policy;

  int requests, tokens, packed_tokens, kv_heads;
  Divisor group;
  Divisor row_tiles;  ///< A KV head's rows are its query heads for each token in turn.
  Divisor page_size;
  int pages, capacity, window;
  int table_bytes;        ///< If the page table is small enough to be fetched whole, beside the lengths. Otherwise 0.
  float scale, soft_cap;  ///< A score in base 2 is q.k * scale, or with a cap, soft_cap * tanh of that.

  /// A sequence counts as its keys' units plus `overhead`, rounded up to `granule`. Each of `blocks` takes an equal
  /// share, but at least `least_share`. In pieces, a sequence has up to `granule` of at least `least_share` units.
  int overhead;
  Divisor least_share, granule, blocks;
  int is_even;  ///< There is one request, and each of its sequences has `granule` blocks.
};

}  // namespace fusemm::device::attention
