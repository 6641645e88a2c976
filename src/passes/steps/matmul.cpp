#include <algorithm>
#include <cmath>

#include "passes/steps/operand.h"
#include "passes/steps/steps.h"
#include "support/text.h"

namespace fusemm::passes {
namespace {

using ir::Op;

// Sums of more S8 products than this can overflow S32, which a float result must not show.
constexpr int64_t kMaxExactK = (int64_t{1} << 17) - 1;

bool is_shifted(const plan::Operand& operand) { return operand.zero || operand.offset || operand.constant_zero != 0; }

// Whether an operand's values, before any scale, are FP8 values.
bool fits_fp8(const plan::Operand& operand) {
  if (operand.table) return false;
  if (ir::is_fp8(operand.data.dtype)) return !is_shifted(operand);
  if (!ir::is_int4(operand.data.dtype) || operand.offset) return false;
  if (operand.zero && !ir::is_int4(operand.zero->dtype)) return false;
  const double zero = operand.constant_zero;
  const Range range = range_of(operand.data.dtype) - (operand.zero ? range_of(operand.zero->dtype) : Range{});
  return zero == std::floor(zero) && range_of(DType::E4M3).contains(range - Range{zero, zero});
}

// `written` is the wider of the types that the graph gives the operands.
DType float_compute_type(const plan::Matmul& matmul, DType written) {
  const DType a = matmul.a.data.dtype;
  const DType b = matmul.b.data.dtype;
  const bool is_plain = matmul.a.is_plain() && matmul.b.is_plain();
  if (!holds(DType::F32, a) || !holds(DType::F32, b)) return DType::F64;
  if (is_plain && a == DType::S8 && b == DType::S8 && matmul.k <= kMaxExactK) return DType::S8;
  if ((ir::is_fp8(a) || ir::is_fp8(b)) && fits_fp8(matmul.a) && fits_fp8(matmul.b)) return DType::E4M3;
  const DType widest = ir::promote(a, b);
  // Dequantized values are rounded to 16 bits only where the graph itself shows such a type.
  if (!is_plain && !ir::is_half(written) && (!ir::is_half(widest) || matmul.precision == Precision::Highest)) {
    return DType::F32;
  }
  const DType half = ir::is_half(widest) ? widest : (ir::is_half(written) ? written : DType::BF16);
  return holds(half, a) && holds(half, b) ? half : DType::F32;
}

void choose_types(plan::Matmul& matmul, const Planner& planner, const ir::Node& dot) {
  const DType lhs = planner.graph[dot.operands[0]].type.dtype;
  const DType rhs = planner.graph[dot.operands[1]].type.dtype;
  matmul.precision = dot.get<ir::DotAttributes>().precision;
  if (!ir::is_float(dot.type.dtype)) {
    const auto is_s8 = [](const plan::Operand& operand) {
      return operand.is_plain() && operand.data.dtype == DType::S8;
    };
    matmul.compute = is_s8(matmul.a) && is_s8(matmul.b) ? DType::S8 : DType::S32;
  } else if (ir::promote(dot.type.dtype, lhs, rhs) == DType::F64) {
    matmul.compute = DType::F64;
  } else {
    matmul.compute = float_compute_type(matmul, ir::promote(lhs, rhs));
  }
  matmul.accumulator = ir::is_float(matmul.compute) ? ir::promote(matmul.compute, DType::F32) : DType::S32;
  if (matmul.compute == DType::E4M3) matmul.precision = planner.options.precision.value_or(matmul.precision);
  // tf32 has 11 bits, and only floats may be rounded to it.
  const auto is_wide_integer = [](DType dtype) { return ir::is_integer(dtype) && bits_of(dtype) > 8; };
  if (matmul.compute == DType::F32 && (is_wide_integer(matmul.a.data.dtype) || is_wide_integer(matmul.b.data.dtype)))
    matmul.precision = Precision::Highest;
}

// Finds the counts of `dot` in memory, or has them put there. Empty unless it is grouped.
std::optional<plan::ExpertRows> read_expert_rows(Planner& planner, Walker& walker, const ir::Node& dot) {
  if (grouping_of(dot) == ir::Grouped::No) return std::nullopt;
  const ir::Node& counts = planner.graph[dot.operands[2]];
  const std::string note = format("{} is written out for {}, which groups its rows by it.", counts.name, dot.name);
  const auto read = [&](const Piece& piece) { return planner.read(piece.node, false, note).access(piece.index); };
  const Piece whole{dot.operands[2], Index::variable(Batch, counts.type.elements())};
  const Piece source = walker.peel(whole);
  std::optional<plan::Access> access;
  if (planner.graph[source.node].type.dtype == DType::S32) access = read(source);
  return plan::ExpertRows{access ? *access : read(whole).value(), grouping_of(dot) == ir::Grouped::Masked};
}

// The matmul as the kernel sees it, which may differ from the graph's in its batch and in which side is which.
class MatmulStep {
 public:
  MatmulStep(Planner& planner, const Task& task)
      : planner_(planner),
        task_(task),
        group_(planner.schedule.groups[task.group]),
        dot_(planner.graph[group_.anchor]),
        walker_(planner),
        sides_{read_side(planner, walker_, dot_, 0), read_side(planner, walker_, dot_, 1)},
        extent_(group_.extent),
        frame_(frame_of(extent_)) {
    if (group_.partner) second_ = read_side(planner, walker_, planner.graph[*group_.partner], 1 - group_.shared_side);
  }

  void add() {
    const std::optional<plan::ExpertRows> expert_rows = read_expert_rows(planner_, walker_, dot_);
    if (!expert_rows && !split_batch(0)) split_batch(1);
    const bool swaps = !expert_rows && should_swap();
    if (swaps) {
      std::swap(extent_[Row], extent_[Column]);
      const auto [batch, row, column] = frame_of(extent_);
      for (Index& axis : frame_) axis = substitute(axis, {batch, column, row});
    }
    plan::Matmul matmul{extent_[Batch],
                        extent_[Row],
                        extent_[Column],
                        sides_[0].extent[Column],
                        sides_[swaps ? 1 : 0].operand,
                        sides_[swaps ? 0 : 1].operand};
    if (second_) matmul.paired_b = second_->operand;
    matmul.expert_rows = expert_rows;
    matmul.a_rows = sides_[0].rows;
    choose_types(matmul, planner_, dot_);

    Lowering lowering(planner_, false, task_.group);
    lowering.frame = frame_;
    lowering.dots[group_.anchor] = scaled_accumulator(lowering, matmul.accumulator, 0);
    if (second_) lowering.dots[*group_.partner] = scaled_accumulator(lowering, matmul.accumulator, 1);
    for (const Write& write : task_.writes) lowering.store_at_home(write);
    matmul.epilogue = lowering.builder.finish();
    // Scales are grouped by the axes along which they vary, and with one row none varies along the rows.
    if (!planner_.options.batch_invariant) matmul.epilogue = combine_scales(matmul.epilogue);
    lowering.computed.merge(walker_.passed);
    planner_.add_step({.work = std::move(matmul), .notes = notes()}, false, lowering.computed);
    // Last to first, as if the two matmuls were apart: weights are then packed alike in either case.
    if (second_) {
      for (const Table& table : second_->tables) add_table_step(planner_, table, planner_.graph[*group_.partner]);
    }
    for (const Side& side : sides_) {
      for (const Table& table : side.tables) add_table_step(planner_, table, dot_);
    }
  }

 private:
  static Axis axis_of(int side) { return side == 0 ? Row : Column; }

  std::vector<std::string> notes() const {
    const FusionLimit& limit = limit_of(planner_.limits, group_.anchor);
    std::vector<std::string> notes{limit.why_single, limit.why_no_blocks, limit.why_bare};
    std::erase(notes, "");
    return notes;
  }

  const Placement& placement_of(const Write& write) const {
    return planner_.schedule.placements[planner_.traits[write.node].origin];
  }
  std::optional<plan::Access> access_of(const Write& write, const Frame& frame) const {
    return write.storage.access(substitute(placement_of(write).home, frame));
  }

  // Rows that lie in memory as several runs become a batch of those runs.
  bool split_batch(int which) {
    if ((second_ && which != group_.shared_side) || (group_.block != 0 && axis_of(which) == group_.block_axis)) {
      return false;
    }
    const Side& side = sides_[which];
    std::vector<plan::Term> terms = side.operand.data.terms;
    std::erase_if(terms, [](const plan::Term& term) { return term.axis != Row; });
    if (extent_[Batch] != 1 || side.is_constant || terms.empty() || terms.size() > 2) return false;
    const int64_t run = std::max(terms[0].modulus, terms.back().divisor);
    if (run == 1 || side.extent[Row] % run != 0) return false;

    Point extent = extent_;
    extent[Batch] = side.extent[Row] / run;
    extent[axis_of(which)] = run;
    Frame frame = frame_of(extent);
    frame[axis_of(which)] = frame[Batch] * run + frame[axis_of(which)];
    if (!std::ranges::all_of(task_.writes, [&](const Write& write) { return access_of(write, frame).has_value(); })) {
      return false;
    }
    Frame rows = frame_of({extent[Batch], run, side.extent[Column]});
    rows[Row] = rows[Batch] * run + rows[Row];
    plan::Operand operand = side.operand;
    const auto move = [&](plan::Access& access) {
      const Index offset = substitute(to_index(access, side.extent), rows);
      access = to_access(access.buffer, access.dtype, offset);
      return offset.is_known();
    };
    if (!move(operand.data) || !operand.data.stride(Row) || !operand.data.stride(Batch)) return false;
    for (auto* access : {&operand.scale, &operand.zero, &operand.offset}) {
      if (*access && !move(**access)) return false;
    }
    sides_[which].operand = std::move(operand);
    extent_ = extent;
    frame_ = frame;
    return true;
  }

  // The weight should be b. Failing that, blocks and the largest store should lie along Column.
  bool should_swap() const {
    if (second_) return group_.shared_side == 1;
    const auto weight = [&](int which) {
      const DType own = sides_[which].operand.data.dtype, other = sides_[1 - which].operand.data.dtype;
      return std::tuple(ir::is_sub_byte(own), sides_[which].is_constant, bits_of(own) == 8 && ir::is_half(other));
    };
    if (weight(0) != weight(1)) return weight(0) > weight(1);
    if (group_.block != 0 && group_.block_axis == Column) return false;
    if (planner_.options.batch_invariant) return false;  // A lone row would lie along Column as it is.
    const Write& main = *std::ranges::max_element(task_.writes, {}, [&](const Write& write) {
      return product_of(write.storage.view.shape) * bits_of(write.storage.dtype);
    });
    if (placement_of(main).level != Level::Point) return false;
    const plan::Access access = access_of(main, frame_).value();
    return std::ranges::any_of(access.terms,
                               [](const plan::Term& term) { return term.axis == Row && term.stride == 1; });
  }

  ValueId scaled_accumulator(Lowering& lowering, DType accumulator, int number) const {
    Builder& builder = lowering.builder;
    const ValueId sum =
        builder.add({.kind = plan::Value::Kind::Accumulator, .dtype = accumulator, .accumulator = number});
    ValueId scaled = sum;
    const DType dtype = ir::promote(accumulator, DType::F32);
    for (const int which : {0, 1}) {
      const Side& side = number == 1 && which != group_.shared_side ? *second_ : sides_[which];
      for (const Piece& factor : side.factors) {
        const ValueId scale = lower_piece(lowering, factor, {frame_[Batch], frame_[axis_of(which)], 0}, dtype);
        scaled = builder.apply(factor.is_inverse ? Op::Divide : Op::Multiply, {builder.cast(scaled, dtype), scale});
      }
    }
    if (scaled == sum || grouping_of(dot_) != ir::Grouped::Contiguous) return scaled;
    // Rows past the last group stay 0, whatever their scales hold.
    const ValueId is_zero = builder.apply(Op::Equal, {sum, builder.constant(accumulator, 0.0)});
    return builder.apply(Op::Select, {is_zero, builder.constant(dtype, 0.0), scaled});
  }

  Planner& planner_;
  const Task& task_;
  const FusionGroup& group_;
  const ir::Node& dot_;
  Walker walker_;
  std::array<Side, 2> sides_;
  std::optional<Side> second_;  // The partner's own side.
  Point extent_;
  Frame frame_;
};

}  // namespace

void add_matmul(Planner& planner, const Task& task) { MatmulStep(planner, task).add(); }

}  // namespace fusemm::passes
