#include "passes/packing/layouts.h"

#include <algorithm>
#include <cmath>

#include "passes/fusion/planner.h"
#include "passes/steps/builder.h"

namespace fusemm::passes {
namespace {

using plan::Access;

std::vector<plan::Term> terms_of(const Index& offset) { return to_access(0, DType::U8, offset).terms; }

bool has_tuned_types(const plan::Matmul& matmul, const plan::Operand& weights) {
  const DType a = matmul.a.data.dtype;
  return ir::is_int4(weights.data.dtype) && matmul.a.is_plain() &&
         (ir::is_fp8(a) ? matmul.compute == DType::E4M3 : ir::is_half(a) && matmul.compute == a);
}

bool has_tuned_zero(const plan::Operand& weights, bool fp8_activations) {
  const bool is_signed = weights.data.dtype == DType::S4;
  const double zero = weights.constant_zero;
  if (zero != std::round(zero)) return false;
  if (!weights.zero) return is_signed ? zero >= -8 && zero <= 8 : zero >= 0 && zero <= 16;
  if (weights.zero->dtype != weights.data.dtype && (fp8_activations || weights.zero->dtype == DType::S4)) return false;
  return zero == 0 || zero == 1;
}

// The point that lies at `position`, or would if the extent were large enough.
Frame point_at(const Index& position, std::vector<plan::Term> terms) {
  std::ranges::stable_sort(terms, std::greater<>(), &plan::Term::stride);
  Frame point;
  Index rest = position;
  for (const plan::Term& term : terms) {
    const auto [digit, lower] = divide(rest, term.stride);
    point[term.axis] = point[term.axis] + digit * term.divisor;
    rest = lower;
  }
  return point;
}

}  // namespace

Point distinct_extent(const Access& access, Point extent) {
  for (const Axis axis : plan::kAxes) {
    if ((access.axes() & bit(axis)) == 0) extent[axis] = 1;
  }
  return extent;
}

Arrangement k_major(DType dtype, const Point& extent) {
  const auto [batch, row, depth] = frame_of(extent);
  const int64_t length = padded_row(dtype, extent[Column]);
  return {terms_of((batch * extent[Row] + row) * length + depth), extent[Batch] * extent[Row], length};
}

std::optional<plan::FragmentOrder> fragment_order_for(const plan::Matmul& matmul, const plan::Operand& weights) {
  const bool is_fp8 = ir::is_fp8(matmul.a.data.dtype);
  const auto [batch, rows, depth] = distinct_extent(weights.data, {matmul.batch, matmul.n, matmul.k});
  const auto suits = [&](const std::optional<Access>& values) {
    if (!values) return true;
    const int64_t group = values->block(Column);
    return (group == 32 || group % 64 == 0) && values->dtype != DType::F64 && (batch > 1 || values->block(Batch) == 0);
  };
  if (!has_tuned_types(matmul, weights) || !has_tuned_zero(weights, is_fp8) || rows != matmul.n || depth != matmul.k ||
      !suits(weights.scale) || !suits(weights.zero) || !suits(weights.offset)) {
    return std::nullopt;
  }
  return plan::FragmentOrder{batch, rows, depth, is_fp8};
}

Arrangement arrangement_of(const plan::FragmentOrder& order) {
  const int64_t lines = order.batch * order.depth_units();
  return {order.terms(), lines, order.elements() / lines};
}

Arrangement by_groups(const Access& values, const plan::FragmentOrder& order) {
  const auto [batch, row, depth] = frame_of({order.batch, order.rows, order.depth});
  const int64_t size = values.block(Column) == 0 ? order.depth : values.block(Column);
  const int64_t groups = ceil_div(order.depth, size);
  const int64_t length = round_up(order.rows, 128 / bits_of(values.dtype));
  return {terms_of((batch * groups + divide(depth, size).quotient) * length + row), order.batch * groups, length};
}

plan::Map copying(const Access& from, const Access& to, const Point& extent) {
  plan::Map map{extent[Batch] * extent[Row], extent[Column]};
  const Frame point = frame_of(map.extent());
  const auto [batch, row] = divide(point[Row], extent[Row]);
  const Frame frame{batch, row, point[Column]};
  Builder builder;
  const Index source = substitute(to_index(from, extent), frame, builder.namer());
  builder.store(builder.load(from.buffer, from.dtype, source),
                to_access(to.buffer, to.dtype, substitute(to_index(to, extent), frame)));
  map.body = builder.finish();
  return map;
}

plan::Map filling(const Access& from, plan::BufferId to, const Arrangement& arrangement, const Point& extent) {
  plan::Map map{arrangement.lines, arrangement.line_length};
  const Frame frame = frame_of(map.extent());
  const Index position = frame[Row] * map.columns + frame[Column];
  Builder builder;
  Frame point = point_at(position, arrangement.terms);
  for (const Axis axis : plan::kAxes) point[axis] = builder.clamp(point[axis], extent[axis]);
  const Index source = substitute(to_index(from, extent), point, builder.namer());
  builder.store(builder.load(from.buffer, from.dtype, source), to_access(to, from.dtype, position));
  map.body = builder.finish();
  return map;
}

}  // namespace fusemm::passes
