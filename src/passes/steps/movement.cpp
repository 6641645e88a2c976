// The data movement that is not a view. Every load stays in bounds, and a select discards what was out of them.

#include <utility>

#include "ir/layout.h"
#include "passes/steps/lowering.h"
#include "plan/features.h"

namespace fusemm::passes {

using ir::Op;

namespace {

// Within a run that starts at a multiple of its length, a position is a remainder, which keeps loads regular and an
// epilogue within its reach. So the end of a head that partial RoPE passes through is cut into such runs.
std::vector<plan::Section> runs_of(plan::Section part, int64_t whole) {
  constexpr int64_t kLeastRun = 16;
  const bool is_end_of_head = part.end == whole && plan::kLongestReach % whole == 0;
  if (!is_end_of_head || part.begin == 0 || part.begin % kLeastRun != 0) return {part};
  std::vector<plan::Section> runs;
  for (int64_t first = part.begin; first < part.end; first = runs.back().end)
    runs.push_back({first, first + (first & -first)});
  return runs;
}

}  // namespace

/// Gathers the conditions under which an element comes from a window.
class Lowering::Guard {
 public:
  explicit Guard(Builder& builder) : builder_(builder) {}

  /// Requires `index` to lie in [0, count), and returns one that always does.
  Index within(const Index& index, int64_t count) {
    if (index.most() < 0 || index.least() >= count) is_possible_ = false;
    if (index.least() < 0) require(Op::GreaterEqual, index, 0);
    if (index.most() >= count) require(Op::Less, index, count);
    return builder_.clamp(index, count);
  }

  void require(Op comparison, const Index& index, int64_t bound) {
    const ValueId test = builder_.apply(comparison, {builder_.compute(index), builder_.compute(bound)});
    condition_ = condition_ ? builder_.apply(Op::And, {*condition_, test}) : test;
  }

  bool is_possible() const { return is_possible_; }
  bool is_certain() const { return !condition_; }
  ValueId condition() const { return condition_.value(); }

 private:
  Builder& builder_;
  std::optional<ValueId> condition_;
  bool is_possible_ = true;
};

ValueId Lowering::choose(ValueId condition, ValueId yes, ValueId no) {
  const DType dtype = ir::promote(builder[yes].dtype, builder[no].dtype);
  return builder.apply(Op::Select, {condition, builder.cast(yes, dtype), builder.cast(no, dtype)});
}

Index Lowering::coordinate(const Shape& shape, int64_t dimension, const Index& index) const {
  return project(shape, {dimension}, index, namer_);
}

Index Lowering::clamped(NodeId integers, const Index& index, int64_t last) {
  if (last == 0) return 0;
  if (is_own_batch(integers, index)) {
    computed.insert(skip_reshapes(integers));
    return builder.clamp(frame[Batch], last + 1);
  }
  const ValueId wanted = builder.cast(value(integers, index), DType::S64);
  const ValueId held = builder.apply(Op::Clamp, {builder.compute(0), wanted, builder.compute(last)});
  if (builder[held].kind == plan::Value::Kind::Constant) return std::get<int64_t>(builder[held].constant);
  return Builder::variable(held, last + 1);
}

ValueId Lowering::pad(const ir::Node& node, const Index& index) {
  const TensorType& type = graph_[node.operands[0]].type;
  if (type.elements() == 0) return value(node.operands[1], 0);
  const auto& [low, high, interior] = node.get<ir::PadAttributes>();
  Guard guard(builder);
  Index source;
  for (int64_t i = 0; i < std::ssize(type.shape); ++i) {
    const int64_t step = interior[i] + 1;
    const Index spread = guard.within(coordinate(node.type.shape, i, index) - low[i], (type.shape[i] - 1) * step + 1);
    const auto [element, gap] = divide(spread, step, namer_);
    if (gap != 0) guard.require(Op::Equal, gap, 0);
    source = source * type.shape[i] + element;
  }
  if (!guard.is_possible()) return value(node.operands[1], 0);
  const ValueId inside = value(node.operands[0], source);
  return guard.is_certain() ? inside : choose(guard.condition(), inside, value(node.operands[1], 0));
}

ValueId Lowering::concatenate(const ir::Node& node, const Index& index) {
  const int64_t dimension = node.dimensions()[0];
  const Dims others = ir::other_dimensions(std::ssize(node.type.shape), {dimension});
  const Index along = coordinate(node.type.shape, dimension, index);
  const Index across = project(node.type.shape, others, index, namer_);
  std::optional<ValueId> joined;
  int64_t end = 0;
  for (const NodeId operand : node.operands) {
    const Shape& shape = graph_[operand].type.shape;
    const int64_t begin = std::exchange(end, end + shape[dimension]);
    for (const auto [first, last] : runs_of({begin, end}, node.type.shape[dimension])) {
      if (first == last || along.least() >= last || along.most() < first) continue;
      const int64_t length = last - first;
      const bool is_inside = along.least() >= first && along.most() < last;
      Index within = first % length == 0 && !is_inside ? divide(along, length).remainder : Index::unknown();
      if (!within.is_known()) within = builder.clamp(along - first, length);
      const Index position = embed(shape, {dimension}, within + (first - begin), namer_);
      const ValueId piece = value(operand, embed(shape, others, across, namer_) + position);
      joined = joined
                   ? choose(builder.apply(Op::Less, {builder.compute(along), builder.compute(first)}), *joined, piece)
                   : piece;
    }
  }
  return joined.value();
}

ValueId Lowering::dynamic_slice(const ir::Node& node, const Index& index) {
  const Shape& shape = graph_[node.operands[0]].type.shape;
  const Dims strides = ir::row_major_strides(shape);
  Index source = View{node.type.shape, strides}.offset(index, namer_);
  for (std::size_t i = 0; i < shape.size(); ++i) {
    source = source + clamped(node.operands[1 + i], 0, shape[i] - node.type.shape[i]) * strides[i];
  }
  return value(node.operands[0], source);
}

ValueId Lowering::dynamic_update_slice(const ir::Node& node, const Index& index) {
  const TensorType& update = graph_[node.operands[1]].type;
  if (update.elements() == 0) return value(node.operands[0], index);
  Guard guard(builder);
  Index source;
  for (int64_t i = 0; i < std::ssize(update.shape); ++i) {
    const Index first = clamped(node.operands[2 + i], 0, node.type.shape[i] - update.shape[i]);
    source = source * update.shape[i] + guard.within(coordinate(node.type.shape, i, index) - first, update.shape[i]);
  }
  if (!guard.is_possible()) return value(node.operands[0], index);
  const ValueId inside = value(node.operands[1], source);
  return guard.is_certain() ? inside : choose(guard.condition(), inside, value(node.operands[0], index));
}

ValueId Lowering::gather(const ir::Node& node, const Index& index) {
  const Shape& shape = graph_[node.operands[0]].type.shape;
  const int64_t dimension = node.dimensions()[0];
  const int64_t inner = ir::row_major_strides(shape)[dimension];
  const int64_t count = graph_[node.operands[1]].type.elements();
  const Shape flat{node.type.elements() / (count * inner), count, inner};
  const Index picked = clamped(node.operands[1], coordinate(flat, 1, index), shape[dimension] - 1);
  return value(node.operands[0], View{flat, {shape[dimension] * inner, 0, 1}}.offset(index, namer_) + picked * inner);
}

}  // namespace fusemm::passes
