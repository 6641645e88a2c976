#include "backends/cudnn/graph.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "plan/algebra.h"
#include "plan/features.h"
#include "plan/footprint.h"
#include "support/text.h"

namespace fusemm::cudnn {
namespace {

using ir::Op;
using plan::Access;
using plan::Axis;
using plan::Batch;
using plan::Column;
using plan::Point;
using plan::Row;
using plan::Value;
using plan::ValueId;

constexpr std::size_t kMostNodes = 50;  // cuDNN's limit for a graph.
constexpr int64_t kGroupUnit = 32;
constexpr int64_t kMixedUnit = 16;  // In elements for a line's length, and in bytes for its address.

constexpr std::array kMemoryTypes{DType::S4,   DType::S8,  DType::U8,   DType::S32, DType::E4M3,
                                  DType::E5M2, DType::F16, DType::BF16, DType::F32};
constexpr std::array kFloatOps{Op::Abs,      Op::Negate,  Op::Floor,   Op::Ceil,     Op::Exp,      Op::Log,
                               Op::Logistic, Op::Tanh,    Op::Erf,     Op::Sqrt,     Op::Rsqrt,    Op::Sin,
                               Op::Cos,      Op::Tan,     Op::Add,     Op::Subtract, Op::Multiply, Op::Divide,
                               Op::Power,    Op::Maximum, Op::Minimum, Op::Select,   Op::Clamp};

bool is_supported(Op op, DType operand) {
  if (operand == DType::Pred) return op == Op::And || op == Op::Or || op == Op::Not;
  return ir::is_half_or_single(operand) && (ir::is_comparison(op) || std::ranges::count(kFloatOps, op) != 0);
}

/// The type in which both operands enter the tensor cores, unless both are FP8.
DType matmul_dtype(const plan::Matmul& matmul) {
  const DType a = matmul.a.data.dtype;
  const bool is_plain = matmul.a.is_plain() && matmul.b.is_plain();
  if (matmul.accumulator == DType::F64) fail("cuDNN's fusions have no f64");
  if (is_plain && a == matmul.b.data.dtype && ir::is_half(a)) return a;
  switch (matmul.compute) {
    case DType::S32: fail("cuDNN's only integer matmul is s8 times s8");
    case DType::E4M3:
      if (!is_plain) fail("cuDNN would round the scaled FP8 or 4-bit operands to 16 bits");
      return DType::BF16;
    case DType::F32:
      if (matmul.precision == Precision::Highest)
        fail("cuDNN rounds f32 operands to tf32, which the highest precision forbids");
      return DType::F32;
    default: return matmul.compute;
  }
}

Point strides_of(const Point& extent, Axis inner, int64_t line_stride, int64_t batch_stride) {
  const Axis outer = across(inner);
  // cuDNN infers the order from all the strides, even those of axes that have one element.
  Point strides{1, 1, 1};
  strides[outer] = extent[outer] > 1 ? line_stride : extent[inner];
  strides[Batch] = extent[Batch] > 1 ? batch_stride : extent[outer] * strides[outer];
  return strides;
}

Point dense_strides(const Point& extent, Axis inner) {
  return strides_of(extent, inner, extent[inner], extent[Row] * extent[Column]);
}

class Builder {
 public:
  Builder(const plan::Request& request, const plan::Matmul& matmul)
      : request_(request), matmul_(matmul), epilogue_(matmul.epilogue) {}

  Graph build() && {
    const DType dtype = matmul_dtype(matmul_);
    const bool is_fp8 =
        ir::is_fp8(matmul_.a.data.dtype) && ir::is_fp8(matmul_.b.data.dtype) && matmul_.compute == DType::E4M3;
    const TensorId a = operand(matmul_.a, matmul_.m, is_fp8 ? matmul_.a.data.dtype : dtype, "the left operand");
    const std::size_t left_tensors = graph_.tensors.size();
    const std::size_t left_nodes = graph_.nodes.size();
    const TensorId b = operand(matmul_.b, matmul_.n, is_fp8 ? matmul_.b.data.dtype : dtype, "the right operand");
    if (!graph_.nodes.empty()) check_mixed_layouts();
    transpose_from(left_tensors, left_nodes);
    if (std::max(at(a).extent[Batch], at(b).extent[Batch]) != matmul_.batch)
      fail("neither operand varies along the batch");

    inner_ = result_order();
    const TensorId sum = add_virtual(dtype == DType::S8 ? DType::S32 : DType::F32, matmul_.extent());
    add_node({.kind = Node::Kind::Matmul, .inputs = {a, b}, .output = sum});
    graph_.fast_accumulation = is_fp8 && matmul_.precision == Precision::Fast;
    add_epilogue(sum);
    return std::move(graph_);
  }

 private:
  GraphTensor& at(TensorId id) { return graph_.tensors[id]; }

  TensorId add(const GraphTensor& tensor) {
    graph_.tensors.push_back(tensor);
    return static_cast<TensorId>(graph_.tensors.size() - 1);
  }
  TensorId add_virtual(DType dtype, const Point& extent) { return add({dtype, extent, dense_strides(extent, inner_)}); }
  TensorId add_constant(double value) { return add({.constant = static_cast<float>(value)}); }

  TensorId add_node(const Node& node) {
    if (graph_.nodes.size() == kMostNodes)
      fail("the step has more than the {} operations of a cuDNN graph", kMostNodes);
    graph_.nodes.push_back(node);
    return node.output;
  }

  TensorId pointwise(Op op, DType dtype, std::vector<TensorId> inputs) {
    Point extent{1, 1, 1};
    for (const TensorId input : inputs) {
      for (const Axis axis : plan::kAxes) extent[axis] = std::max(extent[axis], at(input).extent[axis]);
    }
    // cuDNN prefers the broadcast operand second.
    const bool commutes = op == Op::Add || op == Op::Multiply || op == Op::Maximum || op == Op::Minimum;
    if (commutes && (at(inputs[0]).extent != extent || at(inputs[0]).constant)) std::swap(inputs[0], inputs[1]);
    return add_node({.op = op, .inputs = inputs, .output = add_virtual(dtype, extent)});
  }

  /// A tensor in memory whose lines run along `inner`. It has `extent` only along the axes that the access uses.
  GraphTensor in_memory(const Access& access, Point extent, Axis inner, const char* role) const {
    if (std::ranges::count(kMemoryTypes, access.dtype) == 0)
      fail("cuDNN cannot take {} as {}", role, name_of(access.dtype));
    extent = plan::restricted(extent, access.axes());
    const std::optional<plan::Matrix> matrix = plan::matrix_of(access, extent, inner, request_.buffers);
    if (!matrix || (matrix->line_length == 1 && matrix->lines > 1 && matrix->line_stride != 1)) {
      fail("{} is not a scalar, a contiguous vector, or a matrix in the order of the one that it meets", role);
    }
    const int64_t needed = ir::is_int4(access.dtype) ? 16 : bits_of(access.dtype) / 8;
    if (matrix->alignment() < needed)
      fail("cuDNN needs the address and strides of {} aligned to {} bytes", role, needed);
    return {access.dtype, extent, strides_of(extent, inner, matrix->line_stride, matrix->batch_stride),
            matrix->address};
  }

  // The prologue. Both operands are built over (batch, row, k), and B is transposed afterwards.

  TensorId operand(const plan::Operand& operand, int64_t rows, DType dtype, const char* role) {
    const Point extent{matmul_.batch, rows, matmul_.k};
    const bool is_int4 = ir::is_int4(operand.data.dtype);
    inner_ = plan::either_matrix_of(operand.data, extent, request_.buffers, role).inner;
    if (is_int4 && inner_ != Column) fail("cuDNN needs a 4-bit operand contiguous along K; store the weight as [N,K]");
    if (ir::is_fp8(operand.data.dtype) && request_.target.capability < 89) fail("cuDNN's FP8 needs sm_89 or later");
    if (operand.table) fail("cuDNN looks nothing up in a table");
    // cuDNN 9.19 builds a plan that subtracts a vector from u4 codes, and its kernel faults on an H100.
    // Either may be the cause, so both are refused, with all other pointwise arithmetic on an operand.
    if (operand.zero || operand.offset || operand.constant_zero != 0)
      fail("cuDNN is given no zero point or offset, since its kernel for one has faulted");
    if (operand.data.dtype == DType::U4) fail("cuDNN is given no u4 operand, since its kernel for one has faulted");

    const TensorId data = add(in_memory(operand.data, extent, inner_, role));
    if (operand.scale) return dequantize(data, *operand.scale, extent, dtype);
    return operand.data.dtype == dtype ? data : pointwise(Op::Convert, dtype, {data});
  }

  /// cuDNN 9.19 builds plans that convert an operand in any layout, but on an H100 some give wrong results. Those had
  /// 8-bit lines that end inside a word, and one also had a transposed left operand, which is known to work
  /// only beside 4 bits.
  void check_mixed_layouts() const {
    const auto check = [&](const plan::Operand& operand, int64_t rows, const char* role) {
      const plan::Matrix matrix =
          plan::either_matrix_of(operand.data, {matmul_.batch, rows, matmul_.k}, request_.buffers, role);
      if (matrix.line_length % kMixedUnit != 0 || matrix.alignment() < kMixedUnit) {
        fail("to convert an operand, cuDNN needs the rows of {} a multiple of {} long and aligned to {} bytes", role,
             kMixedUnit, kMixedUnit);
      }
      return matrix.inner;
    };
    if (check(matmul_.a, matmul_.m, "the left operand") != Column && !ir::is_int4(matmul_.b.data.dtype))
      fail("to convert an operand, cuDNN needs A contiguous along K, or a 4-bit B");
    check(matmul_.b, matmul_.n, "the right operand");
  }

  TensorId dequantize(TensorId data, Access scale, const Point& extent, DType dtype) {
    const int64_t group = scale.block(Column);
    if (group == 0 || group % kGroupUnit != 0 || extent[Column] % group != 0 ||
        (extent[Row] > 1 && scale.block(Row) != 1)) {
      fail("cuDNN scales an operand only for each row, in whole groups of a multiple of {} along K", kGroupUnit);
    }
    for (plan::Term& term : scale.terms) {
      if (term.axis == Column && (term.modulus != 0 || std::exchange(term.divisor, 1) != group))
        fail("the scales of an operand do not form a grid of groups");
    }
    const Point groups{extent[Batch], extent[Row], extent[Column] / group};
    const Axis inner = plan::either_matrix_of(scale, groups, request_.buffers, "the table of scales").inner;
    const TensorId scales = add(in_memory(scale, groups, inner, "the table of scales"));
    if (at(scales).extent[Batch] != at(data).extent[Batch])
      fail("cuDNN needs an operand and its scales to have one batch size");
    return add_node({.kind = Node::Kind::Dequantize,
                     .inputs = {data, scales},
                     .output = add_virtual(dtype, at(data).extent),
                     .block = {1, static_cast<std::int32_t>(group)}});
  }

  void transpose_from(std::size_t first_tensor, std::size_t first_node) {
    for (GraphTensor& tensor : std::span(graph_.tensors).subspan(first_tensor)) {
      std::swap(tensor.extent[Row], tensor.extent[Column]);
      std::swap(tensor.strides[Row], tensor.strides[Column]);
    }
    for (Node& node : std::span(graph_.nodes).subspan(first_node)) std::swap(node.block[0], node.block[1]);
  }

  // The epilogue.

  /// All the matrices of an epilogue must be in one order.
  Axis result_order() const {
    const auto is_column_major = [&](const plan::Store& store) {
      return (store.access.axes() & bit(Column)) != 0 && store.access.stride(Column) != 1 &&
             store.access.stride(Row) == 1;
    };
    return std::ranges::any_of(epilogue_.stores, is_column_major) ? Row : Column;
  }

  ValueId source_of(const plan::Store& store) const { return plan::stored_value(epilogue_, store); }

  void add_epilogue(TensorId sum) {
    std::vector<int> uses(epilogue_.values.size());
    for (const plan::Store& store : epilogue_.stores) ++uses[source_of(store)];
    for (std::size_t id = uses.size(); id-- > 0;) {
      for (const ValueId operand : epilogue_.values[id].operands) uses[operand] += static_cast<int>(uses[id] != 0);
    }
    for (ValueId id = 0; id < uses.size(); ++id) tensor_of_.push_back(uses[id] == 0 ? -1 : translate(id, sum));
    for (const plan::Store& store : epilogue_.stores) add_store(store, uses[source_of(store)] == 1);
  }

  TensorId translate(ValueId id, TensorId sum) {
    const Value& value = epilogue_.values[id];
    if (value.dtype == DType::F64) fail("cuDNN's fusions have no f64");
    switch (value.kind) {
      case Value::Kind::Accumulator: return sum;
      case Value::Kind::Constant:
        if (value.dtype == DType::Pred) fail("cuDNN has no constant predicates");
        return add_constant(host::to_double(value.constant));
      case Value::Kind::Pointwise: return translate_pointwise(id);
      case Value::Kind::Reduce: fail("cuDNN is given no reduction");
      case Value::Kind::Load:
        if (ir::is_int4(value.access.dtype)) fail("cuDNN reads 4-bit values only as operands");
        if (value.operands.empty())
          return add(in_memory(value.access, matmul_.extent(), inner_, "an input of the epilogue"));
        [[fallthrough]];
      default: fail("cuDNN cannot compute with indices");
    }
  }

  TensorId translate_pointwise(ValueId id) {
    const Value& value = epilogue_.values[id];
    std::vector<TensorId> inputs;
    for (const ValueId operand : value.operands) inputs.push_back(tensor_of_[operand]);
    const DType operand_dtype = epilogue_.values[value.operands.back()].dtype;
    if (value.op == Op::Convert) {
      // Every pointwise node widens its numbers by itself.
      if (plan::without_widening(epilogue_, id) != id && operand_dtype != DType::Pred) return inputs[0];
      check_conversion(value.operands[0], value.dtype);
    } else if (!is_supported(value.op, operand_dtype)) {
      fail("cuDNN has no '{}' of {}", name_of(value.op), name_of(operand_dtype));
    }
    if (value.op == Op::Select) std::ranges::rotate(inputs, inputs.begin() + 1);
    if (value.op == Op::Maximum || value.op == Op::Minimum)
      return extremum(value.op, value.dtype, inputs[0], inputs[1]);
    if (value.op != Op::Clamp) return pointwise(value.op, value.dtype, inputs);
    return extremum(Op::Minimum, value.dtype, extremum(Op::Maximum, value.dtype, inputs[1], inputs[0]), inputs[2]);
  }

  /// cuDNN's own maximum and minimum drop NaN, so each operand that is NaN takes the result's place.
  TensorId extremum(Op op, DType dtype, TensorId a, TensorId b) {
    TensorId result = pointwise(op, dtype, {a, b});
    for (const TensorId operand : {a, b}) {
      if (const std::optional<float> constant = at(operand).constant; constant && !std::isnan(*constant)) continue;
      result = pointwise(Op::Select, dtype, {result, operand, pointwise(Op::Equal, DType::Pred, {operand, operand})});
    }
    return result;
  }

  void check_conversion(ValueId id, DType to) const {
    const DType from = epilogue_.values[id].dtype;
    if (from == to || ir::is_half_or_single(to)) return;
    if (!ir::is_fp8(to)) fail("cuDNN does not convert {} to {} as the graph does", name_of(from), name_of(to));
    const double limit = ir::largest(to);
    bool has_floor = false;
    bool has_ceiling = false;
    for (auto bounded = plan::bounded_of(epilogue_, plan::without_widening(epilogue_, id));
         bounded && bounded->low <= limit && bounded->high >= -limit;
         bounded = plan::bounded_of(epilogue_, bounded->operand)) {
      has_floor |= bounded->low >= -limit;
      has_ceiling |= bounded->high <= limit;
    }
    if (!has_floor || !has_ceiling)
      fail("cuDNN saturates an {} result, so the graph must clamp it to [-{}, {}]", name_of(to), limit, limit);
  }

  void add_store(const plan::Store& store, bool is_only_use) {
    const TensorId source = tensor_of_[source_of(store)];
    if (at(source).extent != matmul_.extent()) fail("a result does not have the shape of the matmul");
    check_conversion(source_of(store), store.access.dtype);
    const GraphTensor result = in_memory(store.access, matmul_.extent(), inner_, "a result");
    const bool rounds_alike = at(source).dtype == DType::F32 || at(source).dtype == result.dtype;
    if (is_only_use && rounds_alike && at(source).is_virtual()) {
      at(source) = result;
    } else if (at(source).dtype == DType::F32 && result.dtype == DType::F32) {
      // cuDNN drops a conversion that changes nothing, and its store with it.
      add_node({.op = Op::Multiply, .inputs = {source, add_constant(1)}, .output = add(result)});
    } else {
      add_node({.op = Op::Convert, .inputs = {source}, .output = add(result)});
    }
  }

  const plan::Request& request_;
  const plan::Matmul& matmul_;
  const plan::Expression& epilogue_;
  Graph graph_;
  Axis inner_ = Column;              ///< The order of the operand or epilogue that is being built.
  std::vector<TensorId> tensor_of_;  ///< By ValueId.
};

}  // namespace

Graph make_graph(const plan::Request& request) {
  const auto* matmul = std::get_if<plan::Matmul>(&request.step.work);
  if (matmul == nullptr) fail("the cuDNN back end runs only matmuls");
  if (request.target.is_cpu()) fail("cuDNN needs a GPU");
  if (const auto reason = plan::beyond_plain_epilogue(*matmul, "cuDNN")) throw Error(*reason);
  if (matmul->expert_rows) fail("cuDNN is not given grouped matmuls, whose row counts only the device knows");
  if (matmul->k == 0) fail("the sum is empty");
  if (std::max({matmul->batch, matmul->m, matmul->n, matmul->k}) > std::numeric_limits<int>::max())
    fail("a dimension needs more than 31 bits");
  // The sum of s8 products is always s32 here, and 2^17 of them may wrap where a float would not.
  if (matmul->compute == DType::S8 && matmul->accumulator != DType::S32 && matmul->k >= 1 << 17)
    fail("cuDNN's s32 sum may overflow");
  return Builder(request, *matmul).build();
}

std::string describe(const Graph& graph) {
  std::vector<std::string_view> words;
  for (const Node& node : graph.nodes) {
    switch (node.kind) {
      case Node::Kind::Matmul: words.emplace_back(graph.fast_accumulation ? "fast_matmul" : "matmul"); break;
      case Node::Kind::Pointwise: words.push_back(name_of(node.op)); break;
      case Node::Kind::Dequantize: words.emplace_back("dequantize"); break;
    }
  }
  return join(words, " ");
}

}  // namespace fusemm::cudnn
