#pragma once

#include "bench/families.h"
#include "fusemm/attention.h"

namespace fusemm::bench {

/// Ragged lengths have the same mean as equal ones.
enum class Lengths : std::uint8_t { Equal, Ragged };

/// What a family's cases have in common.
struct Decoding {
  DType cache = DType::BF16;
  CacheLayout layout = CacheLayout::HND;
  Lengths lengths = Lengths::Equal;
  int64_t tokens = 1;      ///< Of each request.
  bool is_latent = false;  ///< The values are the keys without their last 64 elements.
};

/// The query, the keys, the lengths, the page table, any values, and for E4M3 the scales of keys and values.
std::vector<Input> attention_inputs(const Size& size, const Decoding& decoding);

/// With a row for each head of each token, and the values' columns.
Size attention_result_size(const Size& size, const Decoding& decoding);

Value attention_output(const Size& size, std::span<const Value> inputs, const Decoding& decoding);

/// Sums in f64. The caches may hold only their first pages, which the others repeat.
Tensor attention_reference(const Size& size, std::span<const SharedTensor> inputs, const Sample& sample,
                           const Decoding& decoding);

}  // namespace fusemm::bench
