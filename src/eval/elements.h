#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "fusemm/tensor.h"
#include "host/lanes.h"
#include "support/parallel.h"

// A tensor's elements as lanes, a chunk at a time.
namespace fusemm::eval {

inline constexpr int64_t kChunkSize = 512;
using Chunk = std::array<host::Lane, kChunkSize>;

/// Reads and converts.
inline void read_as(DType dtype, const Tensor& tensor, int64_t first, std::span<host::Lane> lanes) {
  host::read_lanes(tensor, first, lanes);
  host::convert_lanes(lanes, tensor.type().dtype, dtype);
}

/// Calls `body(first, count)` on all cores for the aligned chunks that cover [0, elements).
template <class Body>
void for_each_chunk(int64_t elements, const Body& body) {
  parallel_for(elements, 64 * kChunkSize, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += kChunkSize) body(first, std::min(kChunkSize, end - first));
  });
}

/// A tensor whose chunks `fill(first, lanes)` computes.
template <class Fill>
Tensor generate(const TensorType& type, const Fill& fill) {
  Tensor tensor(type);
  for_each_chunk(type.elements(), [&](int64_t first, int64_t count) {
    Chunk chunk;
    const std::span<host::Lane> lanes = std::span(chunk).first(count);
    fill(first, lanes);
    host::write_lanes(tensor, first, lanes);
  });
  return tensor;
}

}  // namespace fusemm::eval
