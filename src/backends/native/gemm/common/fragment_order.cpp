#include "backends/native/gemm/common/fragment_order.h"

namespace fusemm::native {

std::vector<plan::Term> FragmentOrder::terms() const {
  using enum plan::Axis;
  constexpr int64_t kWord = 8, kThread = 4 * kWord, kQuad = 4 * kThread;
  std::vector<plan::Term> terms;
  const auto add = [&](plan::Axis axis, int64_t divisor, int64_t modulus, int64_t stride) {
    terms.push_back({.axis = axis, .stride = stride, .divisor = divisor, .modulus = modulus});
  };
  if (batch > 1) add(Batch, 1, 0, elements() / batch);
  add(Row, 1, 2, 1);
  add(Row, 2, 0, kQuad);
  if (fp8_activations) {
    add(Column, 1, 4, 2);
    add(Column, 4, 4, kThread);
  } else {
    add(Column, 1, 2, 4);
    add(Column, 2, 4, kThread);
    add(Column, 8, 2, 2);
  }
  add(Column, 16, 4, kWord);
  add(Column, kUnitDepth, 0, row_units() * kUnitRows * kUnitDepth);
  return terms;
}

plan::Arrangement FragmentOrder::arrangement() const {
  const int64_t lines = batch * depth_units();
  return {terms(), lines, elements() / lines, "in the order of the tensor cores' registers"};
}

}  // namespace fusemm::native
