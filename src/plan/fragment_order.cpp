#include "plan/fragment_order.h"

namespace fusemm::plan {

std::vector<Term> FragmentOrder::terms() const {
  constexpr int64_t kWord = 8, kThread = 4 * kWord, kQuad = 4 * kThread;
  std::vector<Term> terms;
  const auto add = [&](Axis axis, int64_t divisor, int64_t modulus, int64_t stride) {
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

}  // namespace fusemm::plan
