#include "backends/native/gemm/common/fragment_order.h"

namespace fusemm::native {

std::vector<plan::Term> FragmentOrder::terms() const {
  using enum plan::Axis;
  const int64_t word = 32 / code_bits, thread = 4 * word, quad = 4 * thread;  // In codes.
  const int64_t per_register = 32 / activation_bits, registers_per_word = word / per_register;
  std::vector<plan::Term> terms;
  const auto add = [&](plan::Axis axis, int64_t divisor, int64_t modulus, int64_t stride) {
    terms.push_back({.axis = axis, .stride = stride, .divisor = divisor, .modulus = modulus});
  };
  if (batch > 1) add(Batch, 1, 0, elements() / batch);
  // A register's nibbles lie as far apart as its elements, for a mask. Its bytes are adjacent, for a conversion.
  add(Row, 1, 2, code_bits == 4 ? 1 : per_register);
  add(Row, 2, 0, quad);
  add(Column, 1, per_register, code_bits == 4 ? registers_per_word : 1);
  add(Column, per_register, 4, thread);
  if (registers_per_word == 4) add(Column, 4 * per_register, 2, 2);
  add(Column, unit_k() / 4, 4, word);
  add(Column, unit_k(), 0, row_units() * kUnitRows * unit_k());
  return terms;
}

plan::Arrangement FragmentOrder::arrangement() const {
  const int64_t lines = batch * k_units();
  return {terms(), lines, elements() / lines, "in the order of the tensor cores' registers"};
}

}  // namespace fusemm::native
