#pragma once

#include <optional>

#include "plan/plan.h"

namespace fusemm::plan {

/// A scale, zero point or offset: one value for each block of `batches` x `rows` x `k` codes, where 0 means all.
struct Factor {
  DType dtype = DType::F32;
  int64_t batches = 0, rows = 0, k = 0;

  bool operator==(const Factor&) const = default;
};

/// How an operand is quantized, with no sizes or addresses. Its value is (codes - zero - constant_zero) * scale +
/// offset. MXFP4 is E2M1 with an E8M0 scale for each 1 x 32. NVFP4 is E2M1 with an E4M3 scale for each 1 x 16; its
/// outer scale is constant along K, so fusion has moved it to the epilogue.
struct WeightFormat {
  DType codes = DType::F32;
  std::optional<Factor> scale, zero, offset;
  double constant_zero = 0;
  bool has_table = false;

  bool is_plain() const { return !scale && !zero && !offset && constant_zero == 0 && !has_table; }
  bool operator==(const WeightFormat&) const = default;
};

inline WeightFormat format_of(const Operand& operand) {
  const auto factor = [](const std::optional<Access>& values) -> std::optional<Factor> {
    if (!values) return std::nullopt;
    return Factor{values->dtype, values->block(Batch), values->block(Row), values->block(Column)};
  };
  return {operand.data.dtype,     factor(operand.scale), factor(operand.zero),
          factor(operand.offset), operand.constant_zero, operand.table.has_value()};
}

}  // namespace fusemm::plan
