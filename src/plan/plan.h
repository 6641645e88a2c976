#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "fusemm/tensor.h"
#include "plan/attention.h"
#include "plan/expression.h"
#include "plan/route.h"

namespace fusemm::plan {

struct Buffer {
  enum class Role : std::uint8_t {
    Parameter,  ///< The caller's. Only prepare steps read those of constant parameters.
    Result,     ///< The caller's.
    Temporary,  ///< In the workspace.
    Packed,     ///< Zeroed, then written once by prepare steps, and shared by programs for every M.
    Literal,    ///< A tensor that the graph spells out.
  };

  Role role = Role::Temporary;
  int index = 0;  ///< Which parameter or result.
  int64_t bytes = 0;
  int64_t alignment = 256;
  std::string name;
  std::shared_ptr<const Tensor> literal;
  /// For a result: the parameter whose elements it holds when a run starts.
  std::optional<int> updates;

  /// Whether a kernel may read it while the kernel before is still running.
  bool is_immutable() const { return role == Role::Packed || role == Role::Literal; }
};

inline constexpr int kTableSize = 16;

/// One side of a matmul, over (batch, row, k). Its value is (data - zero - constant_zero) * scale + offset.
/// Per-channel zero points, 128x128 scales and int4 groups differ only in their accesses' blocks.
/// A scale that is constant along K is in the epilogue instead, unless there is an offset.
struct Operand {
  Access data;
  std::optional<Access> scale;
  std::optional<Access> zero;
  std::optional<Access> offset;
  double constant_zero = 0;
  /// The first of kTableSize adjacent, finite floats. The data are then U4 or U8 places among them, which are clamped.
  std::optional<Access> table;

  bool is_plain() const { return !scale && !zero && !offset && constant_zero == 0 && !table; }
  bool operator==(const Operand&) const = default;
};

/// Calls `visit` for the data of an Operand, and then for each other access that it has.
void for_each_part(auto& operand, const auto& visit) {
  visit(operand.data);
  for (auto* part : {&operand.scale, &operand.zero, &operand.offset, &operand.table}) {
    if (*part) visit(**part);
  }
}

/// Deals a matmul's rows out to its batches, the experts, by counts that only the device knows. A count is clamped to
/// at least 0 and to the rows that are left. The rows of `a` that no expert has may hold anything.
struct ExpertRows {
  Access counts;  ///< S32, over Batch.
  /// Masked: batch b has its first counts[b] rows of m, and the others are not written.
  /// Otherwise the batches share the m rows, taking them in turn, so `a` and the stores have no Batch term. Rows past
  /// the last group have the sum 0, and go through the epilogue with the last batch's coordinate.
  bool masked = false;

  bool operator==(const ExpertRows&) const = default;
};

/// Row r of a matmul's `a` is the row of its accesses that `rows` names, clamped to their `height`.
struct RowGather {
  Access rows;  ///< S32, over Row.
  int64_t height = 1;

  bool operator==(const RowGather&) const = default;
};

/// accumulator[batch, row, column] = sum over k of a[batch, row, k] * b[batch, column, k], then the epilogue.
/// batch, m and n are at least 1; k may be 0.
struct Matmul {
  int64_t batch = 1, m = 1, n = 1, k = 0;
  Operand a, b;
  /// The type in which operands may be multiplied. S8: both are plain S8. E4M3: both are FP8, of either kind, or one is
  /// and the other is 4-bit; scales must then be applied to partial sums, or in a wider type. F16, BF16, F32, F64:
  /// dequantized values may be rounded to it. S32: any other exact integer matmul.
  DType compute = DType::F32;
  DType accumulator = DType::F32;  ///< F32, F64 or S32.
  Precision precision = Precision::Precise;
  Expression epilogue;
  /// A second `b`, such as up beside gate, which has accumulator 1. It differs from `b` only in its accesses'
  /// buffers and bases.
  std::optional<Operand> paired_b;
  std::optional<ExpertRows> expert_rows;  ///< The epilogue then has no grid maximum, and every store spans the rows.
  /// Runs first, in the same launch, and the rest may read what it writes. It has no grid maximum, and its rows are a
  /// multiple of m. It may run more than once.
  std::optional<Map> prologue;
  std::optional<RowGather> a_rows;  ///< Only where the batches share the rows.
  /// Runs last, in the same launch, as when it adds up each token's rows. Of what the epilogue writes, a point of it
  /// reads only its own column. Only where the batches share the rows.
  std::optional<Map> combine;

  Point extent() const { return {batch, m, n}; }
  /// That of the accesses of `a`.
  Point a_extent() const { return {batch, a_rows ? a_rows->height : m, k}; }
  /// Whether the batches take the rows in turn, so that each row belongs to only one.
  bool shares_rows() const { return expert_rows && !expert_rows->masked; }
  bool operator==(const Matmul&) const = default;
};

/// One kernel launch or one library call.
struct Step {
  std::variant<Matmul, Map, Attention, Route> work;
  std::vector<std::string> fused;  ///< Names of the graph's instructions that it computes.
  std::vector<std::string> notes;  ///< For `explain`: what stayed outside it, or why it exists, in a sentence each.
};

struct Plan {
  std::vector<Buffer> buffers;
  std::vector<Step> prepare;  ///< Run once, on constant parameters.
  std::vector<Step> steps;
};

}  // namespace fusemm::plan
