// What the host tells the attention kernel at launch. Plain C++: the host includes this too.
#pragma once

namespace fusemm::device::attention {

/// Keys are dealt out in units of this many. A page is a whole number of them.
inline constexpr int kUnitKeys = 16;
inline constexpr int kMostFactors = 4;

/// A row's part of the softmax is its weighted sum of values, then its greatest score, its total weight and padding.
inline constexpr int kRecordExtra = 4;

enum class Float : int { F32, BF16, F16 };

struct View {
  char* data;            ///< Null if there is no such tensor.
  long long strides[4];  ///< In bytes.
  Float type;            ///< Of those that are read or written too seldom to specialize the kernel.
};

struct Problem {
  View query, result, log_sum_exp;                                ///< Request, token, head, dimension.
  View keys, values;                                              ///< Page, key, KV head.
  View lengths, page_table;                                       ///< Request, position.
  View score_factors[kMostFactors], value_factors[kMostFactors];  ///< Request, KV head.
  float* records;                                                 ///< Two tiles of them for each block.
  unsigned* arrivals;                                             ///< One counter for each block.

  int requests, tokens, kv_heads, group;
  int row_tiles;  ///< A KV head's rows are its query heads for each token in turn.
  int pages, page_size, capacity, window;
  float scale, soft_cap;

  /// A sequence counts as its keys' units plus `overhead`, rounded up to `granule`. A block takes at least
  /// `least_share`.
  int overhead, granule, least_share;
};

}  // namespace fusemm::device::attention
