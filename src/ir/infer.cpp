#include "ir/graph.h"

#include <algorithm>
#include <bitset>

#include "ir/attention.h"
#include "ir/layout.h"
#include "support/text.h"

namespace fusemm::ir {
namespace {

// What a pointwise operation takes, if `dtype` is not among it.
std::string_view unmet_domain(Op op, DType dtype) {
  if ((op >= Op::Floor && op <= Op::Tan) || op == Op::Atan2) return is_float(dtype) ? "" : "floats";
  switch (op) {
    case Op::Not:
    case Op::And:
    case Op::Or:
    case Op::Xor: return is_float(dtype) ? "integers or pred" : "";
    case Op::ShiftLeft:
    case Op::ShiftRightLogical:
    case Op::ShiftRightArithmetic: return is_integer(dtype) ? "" : "integers";
    case Op::Bitcast:
    case Op::Abs:
    case Op::Negate:
    case Op::Sign:
    case Op::Subtract:
    case Op::Divide:
    case Op::Remainder:
    case Op::Power: return dtype == DType::Pred ? "numbers" : "";
    default: return "";
  }
}

class Inference {
 public:
  Inference(const Graph& graph, const Node& node) : graph_(graph), node_(node) {}

  TensorType run() const {
    for (const NodeId id : node_.operands) {
      if (id < 0 || id >= graph_.size()) fail("{}: operand {} is not in the graph", name_of(node_.op), id);
    }
    switch (node_.op) {
      case Op::Parameter: return parameter();
      case Op::Constant: return constant();
      case Op::Iota: return iota();
      case Op::Broadcast: return broadcast();
      case Op::Reshape: return reshape();
      case Op::Transpose: return transpose();
      case Op::Slice: return slice();
      case Op::Reverse: return reverse();
      case Op::Pad: return pad();
      case Op::Concatenate: return concatenate();
      case Op::DynamicSlice: return dynamic_slice();
      case Op::DynamicUpdateSlice: return dynamic_update_slice();
      case Op::Gather: return gather();
      case Op::Scatter: return scatter();
      case Op::Dot: return dot();
      case Op::Reduce: return reduce();
      case Op::RowGroups: return row_groups();
      case Op::TopK: return top_k();
      case Op::Route: return route();
      case Op::Attention:
      case Op::AttentionLogSumExp: return attention();
      default: return pointwise();
    }
  }

 private:
  const TensorType& operand(std::size_t i) const { return graph_[node_.operands[i]].type; }
  int64_t rank(std::size_t i) const { return std::ssize(operand(i).shape); }
  std::size_t count() const { return node_.operands.size(); }

  template <class... Args>
  [[noreturn]] void refuse(fmt::format_string<const Args&...> pattern, const Args&... arguments) const {
    constexpr std::size_t kShown = 8;
    std::vector<std::string> types;
    for (std::size_t i = 0; i < std::min(count(), kShown); ++i) types.push_back(to_string(operand(i)));
    if (count() > kShown) types.emplace_back("...");
    fail("{}({}): {}", name_of(node_.op), join(types), format(pattern, arguments...));
  }

  template <class T = std::monostate>
  const T& expect(std::size_t operands) const {
    if (count() != operands) refuse("takes {} operand{}, not {}", operands, operands == 1 ? "" : "s", count());
    const T* attributes = std::get_if<T>(&node_.attributes);
    if (attributes == nullptr) refuse("has the wrong kind of attributes");
    return *attributes;
  }

  void expect_dimensions(const Dims& dimensions, int64_t rank) const {
    std::bitset<kMaxRank> seen;
    for (const int64_t dimension : dimensions) {
      if (dimension < 0 || dimension >= rank) refuse("dimension {} is out of range for rank {}", dimension, rank);
      if (seen[dimension]) refuse("dimension {} is named twice", dimension);
      seen[dimension] = true;
    }
  }

  int64_t one_dimension(const DimensionAttributes& attributes, int64_t rank) const {
    if (attributes.dimensions.size() != 1) refuse("takes one dimension, not {}", attributes.dimensions.size());
    expect_dimensions(attributes.dimensions, rank);
    return attributes.dimensions[0];
  }

  void expect_one_per_dimension(const Dims& values) const {
    if (std::ssize(values) != rank(0)) refuse("[{}] must have one entry for each dimension", join(values, ","));
  }

  void expect_scalar_second(std::string_view role) const {
    const TensorType scalar{operand(0).dtype, {}};
    if (operand(1) != scalar) refuse("the {} must be {}", role, to_string(scalar));
  }

  const TensorType& declared() const {
    verify_type(node_.type);
    return node_.type;
  }

  TensorType parameter() const {
    if (expect<ParameterAttributes>(0).index < 0) refuse("the index is negative");
    return declared();
  }

  TensorType constant() const {
    const auto& value = expect<ConstantAttributes>(0).value;
    if (!value) refuse("has no value");
    return value->type();
  }

  TensorType iota() const {
    one_dimension(expect<DimensionAttributes>(0), std::ssize(declared().shape));
    return node_.type;
  }

  TensorType pointwise() const {
    const Op op = node_.op;
    expect(arity_of(op));
    const TensorType& last = operand(count() - 1);
    for (std::size_t i = 0; i < count(); ++i) {
      if (operand(i).shape != last.shape) refuse("the operands differ in shape");
      if (op == Op::Select && i == 0) {
        if (operand(0).dtype != DType::Pred) refuse("the condition must be pred");
      } else if (operand(i).dtype != last.dtype) {
        refuse("the operands differ in element type");
      }
    }
    if (const auto domain = unmet_domain(op, last.dtype); !domain.empty()) refuse("takes only {}", domain);
    const DType named = node_.type.dtype;
    if (op == Op::Bitcast && (bits_of(named) != bits_of(last.dtype) || named == DType::Pred)) {
      refuse("{} is not a number of the same width", name_of(named));
    }
    if (op == Op::Convert || op == Op::Bitcast) return {named, last.shape};
    return {is_comparison(op) || op == Op::IsFinite ? DType::Pred : last.dtype, last.shape};
  }

  TensorType broadcast() const {
    const Dims& dimensions = expect<DimensionAttributes>(1).dimensions;
    const Shape& shape = declared().shape;
    expect_one_per_dimension(dimensions);
    expect_dimensions(dimensions, std::ssize(shape));
    if (pick(shape, dimensions) != operand(0).shape) {
      refuse("dimensions {{{}}} of [{}] do not have the operand's sizes", join(dimensions, ","), join(shape, ","));
    }
    return {operand(0).dtype, shape};
  }

  TensorType reshape() const {
    expect(1);
    if (declared().elements() != operand(0).elements()) {
      refuse("{} elements do not make [{}]", operand(0).elements(), join(node_.type.shape, ","));
    }
    return {operand(0).dtype, node_.type.shape};
  }

  TensorType transpose() const {
    const Dims& permutation = expect<DimensionAttributes>(1).dimensions;
    expect_one_per_dimension(permutation);
    expect_dimensions(permutation, rank(0));
    return {operand(0).dtype, pick(operand(0).shape, permutation)};
  }

  TensorType reverse() const {
    const Dims& dimensions = expect<DimensionAttributes>(1).dimensions;
    expect_dimensions(dimensions, rank(0));
    return operand(0);
  }

  TensorType slice() const {
    const auto& [start, limit, step] = expect<SliceAttributes>(1);
    for (const Dims* values : {&start, &limit, &step}) expect_one_per_dimension(*values);
    TensorType type = operand(0);
    for (int64_t i = 0; i < rank(0); ++i) {
      if (start[i] < 0 || start[i] > limit[i] || limit[i] > type.shape[i] || step[i] < 1 || step[i] > kMaxElements) {
        refuse("[{}:{}:{}] does not fit dimension {}", start[i], limit[i], step[i], i);
      }
      type.shape[i] = ceil_div(limit[i] - start[i], step[i]);
    }
    return type;
  }

  TensorType pad() const {
    const auto& [low, high, interior] = expect<PadAttributes>(2);
    for (const Dims* values : {&low, &high, &interior}) expect_one_per_dimension(*values);
    expect_scalar_second("padding value");
    TensorType type = operand(0);
    for (int64_t i = 0; i < rank(0); ++i) {
      const int64_t gaps = std::max<int64_t>(type.shape[i] - 1, 0);
      const bool in_range = std::min(low[i], high[i]) >= -kMaxElements && std::max(low[i], high[i]) <= kMaxElements &&
                            interior[i] >= 0 && interior[i] <= kMaxElements / (gaps + 1);
      type.shape[i] = in_range ? type.shape[i] + low[i] + high[i] + gaps * interior[i] : -1;
      if (type.shape[i] < 0) refuse("padding {}_{}_{} does not fit dimension {}", low[i], high[i], interior[i], i);
    }
    return type;
  }

  TensorType concatenate() const {
    if (count() == 0) refuse("takes at least one operand");
    const int64_t dimension = one_dimension(expect<DimensionAttributes>(count()), rank(0));
    const Dims others = other_dimensions(rank(0), {dimension});
    TensorType type = operand(0);
    for (std::size_t i = 1; i < count(); ++i) {
      if (operand(i).dtype != type.dtype) refuse("the operands differ in element type");
      if (rank(i) != rank(0) || pick(operand(i).shape, others) != pick(type.shape, others)) {
        refuse("the shapes may differ only in dimension {}", dimension);
      }
      type.shape[dimension] += operand(i).shape[dimension];
      verify_type(type);
    }
    return type;
  }

  void expect_starts_after(std::size_t tensors) const {
    expect(tensors + (count() > 0 ? rank(0) : 0));
    for (std::size_t i = tensors; i < count(); ++i) {
      if (rank(i) != 0 || !is_integer(operand(i).dtype)) refuse("each start must be a scalar integer");
    }
  }

  void expect_window(const Shape& window) const {
    if (!std::ranges::equal(window, operand(0).shape, std::less_equal<>())) {
      refuse("a window of [{}] does not fit", join(window, ","));
    }
  }

  TensorType dynamic_slice() const {
    expect_starts_after(1);
    expect_window(declared().shape);
    return {operand(0).dtype, node_.type.shape};
  }

  TensorType dynamic_update_slice() const {
    expect_starts_after(2);
    expect_window(operand(1).shape);
    if (operand(1).dtype != operand(0).dtype) refuse("the update differs in element type");
    return operand(0);
  }

  TensorType gather() const {
    const auto& attributes = expect<DimensionAttributes>(2);
    const int64_t dimension = one_dimension(attributes, rank(0));
    if (!is_integer(operand(1).dtype)) refuse("the indices must be integers");
    TensorType type = operand(0);
    if (type.shape[dimension] == 0 && operand(1).elements() > 0) refuse("dimension {} is empty", dimension);
    const Shape& picked = operand(1).shape;
    type.shape.insert(type.shape.erase(type.shape.begin() + dimension), picked.begin(), picked.end());
    return type;
  }

  TensorType scatter() const {
    expect<std::monostate>(3);
    if (rank(0) == 0) refuse("a scalar has no rows");
    if (!is_integer(operand(2).dtype)) refuse("the indices must be integers");
    const Shape row(operand(0).shape.begin() + 1, operand(0).shape.end());
    const TensorType rows{operand(0).dtype, concatenated(operand(2).shape, row)};
    if (operand(1) != rows) refuse("the updates must be {}, a row for each index", to_string(rows));
    return operand(0);
  }

  void expect_pairs(std::string_view role, const Dims& lhs, const Dims& rhs) const {
    const Shape left = pick(operand(0).shape, lhs);
    const Shape right = pick(operand(1).shape, rhs);
    if (left != right) refuse("the {} dimensions have sizes [{}] and [{}]", role, join(left, ","), join(right, ","));
  }

  void expect_groups(const DotAttributes& dot) const {
    const bool is_masked = dot.grouped == Grouped::Masked;
    if (dot.rhs_batch.size() != 1 || dot.lhs_batch.size() != (is_masked ? 1 : 0) ||
        rank(0) != std::ssize(dot.lhs_batch) + std::ssize(dot.lhs_contracting) + 1) {
      refuse("a grouped matmul has one dimension of groups and one of rows");
    }
    const TensorType counts{DType::S32, pick(operand(1).shape, dot.rhs_batch)};
    if (operand(2) != counts) refuse("the counts must be {}, one for each group", to_string(counts));
    if (!is_masked && counts.shape[0] == 0) refuse("there must be at least one group");
    if (node_.type.dtype == DType::S64) refuse("a grouped matmul cannot give s64");
  }

  TensorType row_groups() const {
    expect(count() == 2 ? 2 : 1);
    if (operand(0).dtype != DType::S32 || rank(0) != 1 || operand(0).shape[0] == 0) {
      refuse("the counts must be s32[G], with at least one group");
    }
    return {DType::S32, {declared().elements()}};
  }

  TensorType top_k() const {
    expect(1);
    const auto& [dtype, shape] = operand(0);
    const Shape& kept = declared().shape;
    if (!holds(is_float(dtype) ? DType::F32 : DType::S32, dtype)) refuse("takes only types that f32 or s32 can hold");
    if (shape.empty() || shape.back() > INT32_MAX) refuse("needs a last dimension of under 2^31 elements");
    if (!std::equal(shape.begin(), shape.end() - 1, kept.begin(), kept.end() - (kept.empty() ? 0 : 1)) ||
        kept.empty() || kept.back() > shape.back()) {
      refuse("cannot give [{}]: k is at most the last dimension, and the others stay", join(kept, ","));
    }
    return {DType::S32, kept};
  }

  TensorType route() const {
    expect(1);
    const int64_t choices = operand(0).elements(), size = declared().elements();
    if (!is_integer(operand(0).dtype) || rank(0) != 2 || choices == 0) refuse("takes integers of shape [T,k]");
    if (size > INT32_MAX || size <= kRouteTables * choices) {
      refuse("gives a count for each expert and {} numbers for each choice, under 2^31 in all", kRouteTables);
    }
    return {DType::S32, {size}};
  }

  TensorType dot() const {
    const auto* given = std::get_if<DotAttributes>(&node_.attributes);
    const auto& dot = expect<DotAttributes>(given != nullptr && given->grouped != Grouped::No ? 3 : 2);
    const Dims lhs_paired = concatenated(dot.lhs_batch, dot.lhs_contracting);
    const Dims rhs_paired = concatenated(dot.rhs_batch, dot.rhs_contracting);
    expect_dimensions(lhs_paired, rank(0));
    expect_dimensions(rhs_paired, rank(1));
    if (dot.grouped != Grouped::No) expect_groups(dot);
    if (dot.grouped != Grouped::Contiguous) expect_pairs("batch", dot.lhs_batch, dot.rhs_batch);
    expect_pairs("contracting", dot.lhs_contracting, dot.rhs_contracting);
    if (!is_float(node_.type.dtype) && (is_float(operand(0).dtype) || is_float(operand(1).dtype))) {
      refuse("a matmul of floats cannot give {}", name_of(node_.type.dtype));
    }
    const Dims from_lhs = concatenated(dot.lhs_batch, other_dimensions(rank(0), lhs_paired));
    const Dims from_rhs = other_dimensions(rank(1), rhs_paired);
    return {node_.type.dtype, concatenated(pick(operand(0).shape, from_lhs), pick(operand(1).shape, from_rhs))};
  }

  TensorType reduce() const {
    const auto& [dimensions, combiner] = expect<ReduceAttributes>(2);
    expect_dimensions(dimensions, rank(0));
    expect_scalar_second("initial value");
    if (!is_combiner(combiner) || !unmet_domain(combiner, operand(0).dtype).empty()) {
      refuse("cannot combine by {}", name_of(combiner));
    }
    return {operand(0).dtype, pick(operand(0).shape, other_dimensions(rank(0), dimensions))};
  }

  TensorType attention() const {
    const bool has_heads = node_.op == Op::Attention;
    const DType dtype = has_heads ? node_.type.dtype : DType::F32;
    std::vector<TensorType> types;
    for (std::size_t i = 0; i < count(); ++i) types.push_back(operand(i));
    const std::string cause = attention_refusal(expect<AttentionAttributes>(count()), types, dtype);
    if (!cause.empty()) refuse("{}", cause);
    Shape shape = pick(operand(0).shape, all_dimensions(3));
    if (has_heads) shape.push_back(operand(2).shape[3]);
    return {dtype, shape};
  }

  const Graph& graph_;
  const Node& node_;
};

}  // namespace

TensorType infer_type(const Graph& graph, const Node& node) {
  TensorType type = Inference(graph, node).run();
  verify_type(type);
  return type;
}

NodeId add_inferred(Graph& graph, Node node) {
  node.type = infer_type(graph, node);
  return graph.add(std::move(node));
}

}  // namespace fusemm::ir
