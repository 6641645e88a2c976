#include "readers/operations.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "ir/graph.h"
#include "ir/layout.h"
#include "ir/public.h"
#include "readers/expansions.h"

namespace fusemm::readers {
namespace {

using ir::Dims;
using ir::Op;

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  return text;
}

Precision precision_of(const Instruction& dot) {
  const std::string algorithm = lower_case(dot.word_or_empty("algorithm"));
  if (!algorithm.empty() && algorithm != "unset") {
    if (!algorithm.starts_with("dot_")) fail("unknown algorithm {}", quote(algorithm));
    if (algorithm.ends_with("_fast_accum")) return Precision::Fast;
    // The algorithms of several passes, such as dot_bf16_bf16_f32_x6, keep more of an f32 than tf32 does.
    const bool exceeds_tf32 = algorithm.starts_with("dot_f32") || algorithm.starts_with("dot_f64") ||
                              algorithm.find("_x") != std::string::npos;
    return exceeds_tf32 ? Precision::Highest : Precision::Precise;
  }
  const std::string operands = lower_case(dot.word_or_empty("operand_precision"));
  if (operands.find("highest") != std::string::npos) return Precision::Highest;
  return operands.find("high") != std::string::npos ? Precision::Precise : Precision::Fast;
}

// XLA also lets K or a batch be ragged, and lets the groups differ from batch to batch.
void make_ragged(const Instruction& dot, const std::vector<Value>& operands, ir::DotAttributes& attributes) {
  const Dims rows = ir::other_dimensions(operands[0].rank(), attributes.lhs_contracting);
  if (rows.size() != 1 || dot.list_or("lhs_ragged_dims", {}) != rows || !attributes.rhs_batch.empty()) {
    fail(
        "ragged-dot is supported only with ragged rows and without batch dimensions, as in lhs[M,K], rhs[G,K,N] and "
        "group_sizes[G]");
  }
  attributes.rhs_batch = dot.list_or("rhs_group_dims", {});
  attributes.grouped = ir::Grouped::Contiguous;
}

Value lower_dot(const Instruction& dot, std::vector<Value> operands) {
  expect_operands(dot, dot.opcode == "dot" ? 2 : 3);
  ir::DotAttributes attributes{
      .lhs_batch = dot.list_or("lhs_batch_dims", {}),
      .lhs_contracting = dot.list_or("lhs_contracting_dims", {}),
      .rhs_batch = dot.list_or("rhs_batch_dims", {}),
      .rhs_contracting = dot.list_or("rhs_contracting_dims", {}),
      .precision = precision_of(dot),
  };
  if (dot.opcode == "ragged-dot") make_ragged(dot, operands, attributes);
  if (dot.opcode == "masked-dot") attributes.grouped = ir::Grouped::Masked;
  if (operands.size() == 3) operands[2] = ir::narrowed_counts(operands[2]);
  const DType dtype = dot.type ? declared_tensor(dot).dtype : ir::promote(operands[0].dtype(), operands[1].dtype());
  return ir::emit(Op::Dot, operands, attributes, {dtype, {}});
}

bool is_grouped_dot(std::string_view opcode) { return opcode == "ragged-dot" || opcode == "masked-dot"; }

Value lower_compare(const Instruction& compare, std::vector<Value> operands) {
  expect_operands(compare, 2);
  const std::optional<Op> op = ir::comparison_named(compare.word("direction"));
  if (!op) fail("unknown direction {}; it is one of EQ, NE, LT, LE, GT, GE", quote(compare.word("direction")));
  if (compare.word_or_empty("type") == "TOTALORDER" && ir::is_float(operands[0].dtype()) &&
      operands[0].dtype() == operands[1].dtype()) {
    for (Value& operand : operands) operand = total_order_key(operand);
  }
  return ir::emit(*op, operands);
}

// The bounds of a clamp and the condition of a select may be scalars.
Value lower_ternary(Op op, const Instruction& instruction, std::vector<Value> operands) {
  expect_operands(instruction, 3);
  const Shape shape = operands[1].shape();
  if (operands[0].rank() == 0) operands[0] = broadcast_to(operands[0], shape);
  if (operands[2].rank() == 0 && op == Op::Clamp) operands[2] = broadcast_to(operands[2], shape);
  return ir::emit(op, operands);
}

Value lower_broadcast(const Instruction& broadcast, const std::vector<Value>& operands) {
  expect_operands(broadcast, 1);
  const Dims dimensions = operands[0].rank() == 0 ? broadcast.list_or("dimensions", {}) : broadcast.list("dimensions");
  if (std::ranges::any_of(dimensions, [](int64_t dimension) { return dimension < 0; })) fail("a dimension is negative");
  return broadcast_in_dim(operands[0], declared_tensor(broadcast).shape, dimensions);
}

// Without the dimension that lists the parts of one index. StableHLO leaves out an attribute that is 0.
Value single_indices(const Instruction& gather, const Value& indices) {
  const int64_t vector = gather.lists.contains("index_vector_dim") ? gather.integer("index_vector_dim") : 0;
  if (vector == indices.rank()) return indices;
  if (vector < 0 || vector > indices.rank() || indices.shape()[vector] != 1) {
    fail("index_vector_dim {} is not a dimension of size 1 of the indices, {}", vector, to_string(indices.type()));
  }
  return reshape(indices, ir::pick(indices.shape(), ir::other_dimensions(indices.rank(), {vector})));
}

Value lower_gather(const Instruction& gather, const std::vector<Value>& operands) {
  expect_operands(gather, 2);
  const Value& x = operands[0];
  const Dims indexed = gather.list_or("start_index_map", {});
  const Dims& sizes = gather.list("slice_sizes");
  if (std::ssize(sizes) != x.rank())
    fail("slice_sizes must have one entry for each dimension of {}", to_string(x.type()));
  if (indexed.size() != 1 || indexed[0] < 0 || indexed[0] >= x.rank() || sizes[indexed[0]] != 1 ||
      !gather.list_or("operand_batching_dims", {}).empty()) {
    fail(
        "gather is supported only along one dimension, one position for each index and without batching dimensions, "
        "as in x[:, indices] or take(x, indices, axis)");
  }
  const int64_t axis = indexed[0];
  Shape limit = sizes;
  limit[axis] = x.shape()[axis];
  const Value indices = single_indices(gather, operands[1]);
  const Value taken = take(slice(x, Dims(x.rank(), 0), limit), indices, axis);

  // With the indices' dimensions first, and then those of a slice.
  Dims order = ir::all_dimensions(taken.rank());
  std::rotate(order.begin(), order.begin() + axis, order.begin() + axis + indices.rank());
  const Shape window = ir::pick(sizes, ir::other_dimensions(x.rank(), gather.list_or("collapsed_slice_dims", {})));
  const Value slices = reshape(transpose(taken, order), ir::concatenated(indices.shape(), window));
  const Dims offsets = gather.list_or("offset_dims", {});
  const Dims places = ir::concatenated(ir::other_dimensions(slices.rank(), offsets), offsets);
  if (offsets.size() != window.size() || std::ssize(places) != slices.rank()) {
    fail("offset_dims must name {} different dimensions of the result", window.size());
  }
  return transpose(slices, ir::inverse_permutation(places));
}

// The row of an index's parts, as if their dimensions were one; -1 if any is out of range.
Value row_of(const Instruction& scatter, Value indices, const Shape& sizes) {
  const int64_t vector = scatter.lists.contains("index_vector_dim") ? scatter.integer("index_vector_dim") : 0;
  if (sizes.size() == 1) return single_indices(scatter, indices);
  if (vector < 0 || vector >= indices.rank() || indices.shape()[vector] != std::ssize(sizes))
    fail("index_vector_dim {} is not a dimension of size {} of the indices", vector, sizes.size());
  indices = convert(indices, DType::S64);
  std::optional<Value> row;
  for (int64_t i = 0; i < std::ssize(sizes); ++i) {
    Shape start(indices.rank(), 0), limit = indices.shape();
    limit[vector] = (start[vector] = i) + 1;
    const Value part = single_indices(scatter, slice(indices, start, limit));
    const auto size = static_cast<double>(sizes[i]);
    row = select((part >= 0) & (part < size), row ? maximum(*row * size + part, -1) : part, -1);
  }
  return row.value();
}

Value lower_scatter(const Instruction& instruction, const std::vector<Value>& operands) {
  expect_operands(instruction, 3);
  const Value &x = operands[0], &updates = operands[2];
  const Dims indexed = instruction.list_or("scatter_dims_to_operand_dims", {});
  const Dims windows = instruction.list_or("update_window_dims", {});
  const Dims whole = ir::other_dimensions(x.rank(), indexed), counted = ir::other_dimensions(updates.rank(), windows);
  if (indexed.empty() || std::ssize(indexed) + std::ssize(whole) != x.rank() ||
      std::ssize(windows) + std::ssize(counted) != updates.rank() ||
      !std::ranges::is_permutation(indexed, instruction.list_or("inserted_window_dims", {})) ||
      ir::pick(updates.shape(), windows) != ir::pick(x.shape(), whole) ||
      !instruction.list_or("input_batching_dims", {}).empty()) {
    fail(
        "scatter is supported only for whole rows and without batching dimensions, as in x.at[slots].set(rows) or "
        "x.at[requests, positions].set(rows)");
  }
  const Dims order = ir::concatenated(indexed, whole);
  const Shape sizes = ir::pick(x.shape(), indexed);
  const Shape flat = ir::concatenated({TensorType{x.dtype(), sizes}.elements()}, ir::pick(x.shape(), whole));
  const Value rows = scatter(reshape(transpose(x, order), flat), row_of(instruction, operands[1], sizes),
                             transpose(updates, ir::concatenated(counted, windows)));
  return transpose(reshape(rows, ir::pick(x.shape(), order)), ir::inverse_permutation(order));
}

// Each leaves the field as it is if the instruction does not name it.

void read_attribute(const Instruction& instruction, std::string_view key, double& field) {
  if (!instruction.words.contains(key) && key != "score_scale") return;
  const std::string& text = instruction.word(key);
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), field);
  if (error != std::errc() || end != text.data() + text.size()) fail("{} is {}, not a number", key, quote(text));
}

void read_attribute(const Instruction& instruction, std::string_view key, int64_t& field) {
  if (instruction.lists.contains(key)) field = instruction.integer(key);
}

void read_attribute(const Instruction& instruction, std::string_view key, bool& field) {
  const std::string text = instruction.word_or_empty(key);
  if (!text.empty() && text != "true" && text != "false") fail("{} is {}, not true or false", key, quote(text));
  if (!text.empty()) field = text == "true";
}

Value lower_attention(Op op, const Instruction& attention, const std::vector<Value>& operands) {
  ir::AttentionAttributes attributes;
  ir::for_each_attribute(attributes, [&](std::string_view key, auto& field) { read_attribute(attention, key, field); });
  return ir::emit(op, operands, attributes, declared_tensor(attention));
}

Value lower_native(Op op, const Instruction& instruction, const std::vector<Value>& operands) {
  const auto list = [&](std::string_view key) { return instruction.list_or(key, {}); };
  switch (op) {
    case Op::Convert:
    case Op::Reshape: return ir::emit(op, operands, {}, declared_tensor(instruction));
    case Op::Bitcast: expect_operands(instruction, 1); return bitcast(operands[0], declared_tensor(instruction).dtype);
    case Op::Select:
    case Op::Clamp: return lower_ternary(op, instruction, operands);
    case Op::Broadcast: return lower_broadcast(instruction, operands);
    case Op::Transpose:
    case Op::Reverse:
    case Op::Concatenate: return ir::emit(op, operands, ir::DimensionAttributes{instruction.list("dimensions")});
    case Op::Slice: return ir::emit(op, operands, ir::SliceAttributes{list("start"), list("limit"), list("step")});
    case Op::Pad: return ir::emit(op, operands, ir::PadAttributes{list("low"), list("high"), list("interior")});
    case Op::DynamicSlice: return ir::emit(op, operands, {}, {.shape = instruction.list("dynamic_slice_sizes")});
    case Op::Gather: return lower_gather(instruction, operands);
    case Op::Scatter: return lower_scatter(instruction, operands);
    case Op::Dot: return lower_dot(instruction, operands);
    case Op::Attention:
    case Op::AttentionLogSumExp: return lower_attention(op, instruction, operands);
    case Op::TopK:
    case Op::Route:
    case Op::RowGroups:
      expect_operands(instruction, 1);
      return ir::emit(op, operands, {}, declared_tensor(instruction));
    default: return ir::emit(op, operands);
  }
}

// XLA's CPU compiler splits long reductions into windows that tile their operand.
Value lower_tiling_window(const Instruction& window, const Value& x, const Value& initial, Op combiner) {
  const Dims ones(x.rank(), 1);
  const Dims zeros(x.rank(), 0);
  const Dims size = window.list_or("size", {});
  const Dims stride = window.list_or("stride", ones);
  if (size.size() != ones.size() || stride.size() != ones.size()) fail("the window does not have the operand's rank");
  const Value padded = pad(x, initial, window.list_or("low", zeros), window.list_or("high", zeros));
  Shape covered;
  Shape split;
  Dims within;
  for (int64_t i = 0; i < x.rank(); ++i) {
    if (size[i] < 1 || (stride[i] != size[i] && size[i] != padded.shape()[i]) ||
        window.list_or("lhs_dilate", ones) != ones || window.list_or("rhs_dilate", ones) != ones) {
      fail("reduce-window is supported only for windows that lie side by side, without dilation");
    }
    const int64_t count = padded.shape()[i] / size[i];
    covered.push_back(count * size[i]);
    split.insert(split.end(), {count, size[i]});
    within.push_back(2 * i + 1);
  }
  return ir::emit(Op::Reduce, {reshape(slice(padded, zeros, covered), split), initial},
                  ir::ReduceAttributes{within, combiner});
}

Dims memory_order(const Dims& major_to_minor, int64_t rank) {
  return major_to_minor.empty() ? ir::all_dimensions(rank) : major_to_minor;
}

}  // namespace

const TensorType& declared_tensor(const Instruction& instruction) {
  if (!instruction.type || !instruction.type->tensor) fail("{} needs a tensor type for its result", instruction.opcode);
  return *instruction.type->tensor;
}

void expect_operands(const Instruction& instruction, std::size_t count) {
  if (instruction.operands.size() == count) return;
  fail("{} takes {} operand{}, not {}", instruction.opcode, count, count == 1 ? "" : "s", instruction.operands.size());
}

bool is_tensor_operation(std::string_view opcode) {
  return ir::op_named(opcode) || is_grouped_dot(opcode) || expansion_of(opcode) != nullptr || opcode == "compare" ||
         opcode == "reduce-precision";
}

Value lower_operation(Graph& graph, const Instruction& instruction, const std::vector<Value>& operands) {
  const std::optional<Op> op = ir::op_named(instruction.opcode);
  if (op == Op::Iota) {
    expect_operands(instruction, 0);
    const ir::DimensionAttributes along{instruction.list("iota_dimension")};
    return ir::emit(graph, {.op = Op::Iota, .type = declared_tensor(instruction), .attributes = along});
  }
  if (op) return lower_native(*op, instruction, operands);
  if (is_grouped_dot(instruction.opcode)) return lower_dot(instruction, operands);
  if (instruction.opcode == "compare") return lower_compare(instruction, operands);
  expect_operands(instruction, 1);
  if (const Expansion expand = expansion_of(instruction.opcode)) return expand(operands[0]);
  return reduce_precision(operands[0], instruction.integer("exponent_bits"), instruction.integer("mantissa_bits"));
}

Value lower_bitcast(const Instruction& instruction, const Value& x, const Dims& major_to_minor) {
  const TensorType& result = declared_tensor(instruction);
  const int from_bits = bits_of(x.dtype());
  const int to_bits = bits_of(result.dtype);
  if (x.type().elements() * from_bits != result.elements() * to_bits) {
    fail("bitcast({}): {} does not have the same size", to_string(x.type()), to_string(result));
  }
  Value memory = transpose(x, memory_order(major_to_minor, x.rank()));
  if (to_bits > from_bits) memory = reshape(memory, {result.elements(), to_bits / from_bits});
  const Dims order = memory_order(instruction.type->major_to_minor, std::ssize(result.shape));
  return transpose(reshape(bitcast(memory, result.dtype), ir::pick(result.shape, order)),
                   ir::inverse_permutation(order));
}

Value lower_reduction(const Instruction& instruction, const Value& x, const Value& initial, Op combiner) {
  if (instruction.opcode == "reduce-window") return lower_tiling_window(instruction, x, initial, combiner);
  return ir::emit(Op::Reduce, {x, initial}, ir::ReduceAttributes{instruction.list("dimensions"), combiner});
}

}  // namespace fusemm::readers
