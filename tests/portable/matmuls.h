#pragma once

#include <optional>
#include <string>
#include <vector>

#include "plan/backend.h"

// Matmuls written as steps, so that tests reach every way of reading an operand, whatever fusion would make.
namespace fusemm::portable_test {

/// How one array lies in its buffer.
struct Array {
  DType dtype = DType::BF16;
  bool transposed = false;  ///< Whether its lines run along the rows.
  int64_t padding = 0;      ///< Elements between lines.
  int64_t base = 0;
  int64_t alignment = 256;
  int64_t block_rows = 1, block_k = 1;
  bool shared = false;     ///< By the whole batch.
  bool reversed = false;   ///< Along K.
  bool fragments = false;  ///< In blocks of 16 by 16, each shuffled as packed weights are.
};

struct Side {
  Array data;
  std::optional<Array> scale, zero, offset;
  double constant_zero = 0;
};

struct MatmulSpec {
  std::string name;
  int64_t batch = 1, m = 1, n = 1, k = 0;
  Side a, b;
  DType compute = DType::BF16;
  DType accumulator = DType::F32;
  Precision precision = Precision::Precise;
};

/// One step, which stores the accumulators as they are in buffer 0.
plan::Plan plan_of(const MatmulSpec& matmul);

plan::Offer offer_for(const plan::Plan& plan, const plan::Target& target);

/// Contents for each buffer. Elements are small multiples of a power of two, so that every arithmetic is exact;
/// padding and the result hold NaN.
std::vector<std::vector<std::byte>> contents_of(const plan::Plan& plan);

/// Between them they take every path through the kernel.
std::vector<MatmulSpec> matmuls();

}  // namespace fusemm::portable_test
