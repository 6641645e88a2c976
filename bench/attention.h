#pragma once

#include "bench/families.h"
#include "fusemm/attention.h"

namespace fusemm::bench {

/// Ragged lengths have the same mean as equal ones.
enum class Lengths : std::uint8_t { Equal, Ragged };

/// The query, the keys, the values, the lengths, the page table, and for E4M3 the scales of keys and values.
std::vector<Input> attention_inputs(const Size& size, DType cache, CacheLayout layout, Lengths lengths);

Value attention_output(std::span<const Value> inputs, CacheLayout layout);

/// Sums in f64. The caches may hold only their first pages, which the others repeat.
Tensor attention_reference(const Size& size, std::span<const SharedTensor> inputs, const Sample& sample,
                           CacheLayout layout);

}  // namespace fusemm::bench
