// Products are checked and queued when they are issued. The warps that wait for their commit compute them.
#pragma once

#include "tests/tcgen05/model/hazards.cuh"

namespace fusemm::device::tcgen05::model {

DEVICE void require_legal_matrix(uint64 descriptor, bool is_mn_major, uint32 extent) {
  forbid(problem_with_matrix(descriptor, is_mn_major, extent));
  const Matrix matrix = decode_matrix(descriptor);
  require(matrix.start >= shared_window().begin && end_address(matrix, is_mn_major, extent) <= shared_window().end,
          MODEL_RULE("an operand outside the block's dynamic shared memory"));
}

/// A commit covers the products of its own thread only. With one issuer at a time, those are all before it.
DEVICE void take_turn_to_issue() {
  require(books().issuer == threadIdx.x || this_warp().known == books().issued,
          MODEL_RULE("not modelled: products or commits of two threads in flight"));
  require(books().issued + 1 - this_warp().known < kMaxOperations,
          MODEL_RULE("not modelled: so many products in flight"));
  books().issuer = threadIdx.x;
}

OUTLINED void issue_product(uint32 d, uint64 a, bool a_is_shared, uint64 b, uint32 word, bool accumulates) {
  forbid(problem_with_instruction(word));
  const Instruction instruction = decode_instruction(word);
  Operation product{.d = d, .instruction = word, .a = a, .b = b, .accumulates = accumulates};
  forbid(problem_with_d(d, instruction));
  product.d_cells = region_of(d, instruction.m, instruction.n);
  if (a_is_shared) {
    require_legal_matrix(a, instruction.a_is_mn_major, instruction.m);
  } else {
    forbid(problem_with_a(static_cast<uint32>(a), d, instruction));
    product.a_cells = region_of(static_cast<uint32>(a), instruction.m, kK / 2);
  }
  require_legal_matrix(b, instruction.b_is_mn_major, instruction.n);

  const Lock lock;
  take_turn_to_issue();
  admit_product(product);
  operation(++books().issued) = product;
}

DEVICE uint16 shared_element(uint64 descriptor, bool is_mn_major, uint32 mn, uint32 k) {
  const Window window = shared_window();
  const uint32 address = element_address(decode_matrix(descriptor), is_mn_major, mn, k);
  return *reinterpret_cast<const uint16*>(window.bytes + (address - window.begin));
}

struct Vector {
  float values[kK];
};

/// Row `mn` of A, or column `mn` of B.
OUTLINED Vector read_operand(const Operation& product, bool is_a, uint32 mn) {
  const Instruction instruction = decode_instruction(product.instruction);
  const uint64 operand = is_a ? product.a : product.b;
  const bool is_mn_major = is_a ? instruction.a_is_mn_major : instruction.b_is_mn_major;
  const bool is_shared = !is_a || product.a_cells.groups == 0;
  Vector vector;
  ROLLED
  for (uint32 k = 0; k < kK; ++k) {
    const uint32 element = is_shared ? shared_element(operand, is_mn_major, mn, k)
                                     : at(cell_of_a(static_cast<uint32>(operand), instruction.m, mn, k)) >> k % 2 * 16;
    vector.values[k] = widen(static_cast<uint16>(element), instruction.is_bf16);
  }
  return vector;
}

/// A whole warp computes the rows in one quarter. Each thread has one, and fetches one of every 32 columns of B.
OUTLINED void compute(const Operation product, uint32 quarter) {
  const Instruction instruction = decode_instruction(product.instruction);
  const uint32 lane = lane_index(), rows = instruction.m / kWarps, row = quarter * rows + lane % rows;
  const Vector a = read_operand(product, true, row);
  Vector b{};
  ROLLED
  for (uint32 n = 0; n < instruction.n; ++n) {
    if (n % 32 == 0) b = read_operand(product, false, least(n + lane, instruction.n - 1));
    uint32& cell = at(cell_of_d(product.d, instruction.m, row, n));
    const float before = product.accumulates && lane < rows ? __uint_as_float(cell) : 0;
    float sum = 0;
    UNROLL
    for (uint32 k = 0; k < kK; ++k) sum += a.values[k] * __shfl_sync(kAllLanes, b.values[k], n % 32);
    if (lane < rows) cell = __float_as_uint(instruction.negates ? before - sum : before + sum);
  }
}

}  // namespace fusemm::device::tcgen05::model
