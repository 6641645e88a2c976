#include "tests/support/expected.h"

#include <algorithm>
#include <cmath>

#include "eval/evaluate.h"
#include "eval/operations.h"
#include "ir/layout.h"
#include "ir/public.h"
#include "tests/support/intervals.h"

// What docs/reference/numerics.md allows each operation, in numbers.
namespace fusemm::test {
namespace {

using ir::Op;

// What a tensor was made from, since the last matmul, reduction or rounding to 8 bits.
struct Sources {
  bool fp8 = false;
  bool integer = false;
  bool floats = false;        // Of 16 bits or more.
  bool float_matrix = false;  // The same, with two or more dimensions: a scale like this may vary along K.
  bool shifted_fp8 = false;   // FP8 with a zero point or an offset, which no scale after the sum can stand for.
  bool reduced = false;       // A reduction, such as that of a norm's row factor.

  static Sources of(const TensorType& type) {
    const bool wide = ir::is_float(type.dtype) && !ir::is_fp8(type.dtype);
    const auto dimensions = std::ranges::count_if(type.shape, [](int64_t size) { return size > 1; });
    return {ir::is_fp8(type.dtype), ir::is_integer(type.dtype) && dimensions > 0, wide, wide && dimensions > 1};
  }

  Sources operator|(const Sources& other) const {
    return {fp8 || other.fp8,
            integer || other.integer,
            floats || other.floats,
            float_matrix || other.float_matrix,
            shifted_fp8 || other.shifted_fp8,
            reduced || other.reduced};
  }

  bool is_quantized() const { return fp8 || integer; }
  bool may_be_dequantized_to_half() const { return (fp8 && float_matrix) || shifted_fp8 || (integer && floats); }
};

bool rounds_to_short_float(const ir::Node& node) {
  return (ir::is_pointwise(node.op) || node.op == Op::Dot) && ir::is_float(node.type.dtype) &&
         bits_of(node.type.dtype) <= 16;
}

class Propagation {
 public:
  Propagation(const ir::Graph& graph, Device device, std::optional<Precision> fp8_precision)
      : graph_(graph), on_gpu_(device != Device::Cpu), fp8_precision_(fp8_precision) {
    for (ir::NodeId id = 0; id < graph.size(); ++id) {
      sources_.push_back(sources_of(graph[id]));
      coarse_ |= on_gpu_ && rounds_to_short_float(graph[id]);
    }
  }

  Expected expected_of(const ir::Node& node, ExpectedOperands operands) const {
    if (ir::is_attention(node.op)) return expected_attention(node, operands, on_gpu_);
    std::vector<const Tensor*> values;
    for (const Expected* operand : operands) values.push_back(&operand->value);
    Expected expected{eval::evaluate_node(node, values)};
    const bool inherits = std::ranges::any_of(operands, [](const Expected* each) { return each->bounds.has_value(); });
    // A test must keep its scores further apart than their errors.
    if (node.type.elements() == 0 || ir::is_routing(node.op) || !(inherits || is_inexact(node))) return expected;
    if (node.op == Op::Dot) {
      expected.bounds = dot_bounds(node, expected.value, operands, dot_slack(node));
    } else if (node.op == Op::Reduce) {
      expected.bounds = reduce_bounds(node, expected.value, operands);
    } else if (ir::is_pointwise(node.op)) {
      expected.bounds = pointwise_bounds(node, expected.value, operands, slack_of(node));
    } else {
      expected.bounds = movement_bounds(node, operands);
    }
    return expected;
  }

 private:
  Sources sources_of(const ir::Node& node) const {
    const bool is_sum = node.op == Op::Dot || node.op == Op::Reduce || ir::is_attention(node.op);
    if (node.operands.empty() || is_sum || bits_of(node.type.dtype) <= 8) {
      return Sources::of(node.type) | Sources{.reduced = node.op == Op::Reduce};
    }
    Sources sources;
    for (const ir::NodeId operand : node.operands) sources = sources | sources_[operand];
    sources.shifted_fp8 |= sources.fp8 && (node.op == Op::Add || node.op == Op::Subtract);
    return sources;
  }

  DType operand_type(const ir::Node& node) const { return graph_[node.operands[0]].type.dtype; }

  // Whether it may differ from the reference even when its operands do not.
  bool is_inexact(const ir::Node& node) const {
    if (!ir::is_float(node.type.dtype)) return false;
    if (node.op == Op::Convert) return ir::is_half(node.type.dtype) && bits_of(operand_type(node)) > 8;
    if (node.op != Op::Reduce) return node.op == Op::Dot || slack_of(node).relative > 0;
    const Op combiner = node.get<ir::ReduceAttributes>().combiner;
    return combiner == Op::Add || combiner == Op::Multiply;
  }

  Slack slack_of(const ir::Node& node) const {
    const Op op = node.op;
    const bool is_function = (op >= Op::Exp && op <= Op::Tan) || op == Op::Power || op == Op::Atan2;
    if (!ir::is_float(node.type.dtype) || ir::is_fp8(node.type.dtype)) return {};
    if (!is_function && (op < Op::Add || op > Op::Divide)) return {};
    if (node.type.dtype == DType::F64) return {0x1p-49};
    // Four units in f32's last place cover reciprocals, fused multiply-adds and reordered scales.
    if (!is_function || op == Op::Sqrt || op == Op::Rsqrt) return {0x1p-21};
    if (!coarse_) return {0x1p-17};
    // The hardware's tanh is good to 11 bits, and its logarithm, sine and cosine have an absolute error.
    return {0x1p-10, op == Op::Log || op == Op::Sin || op == Op::Cos ? 0x1p-20 : 0};
  }

  // The deviation of the rounding that an operand may get on its way into the tensor cores.
  double operand_rounding(ir::NodeId id, Precision precision) const {
    const ir::Node& node = graph_[id];
    // Where a norm is split, the operand is rounded before it gets its row factor.
    if (node.type.dtype == DType::BF16 && sources_[id].reduced) return 0x1p-9;
    if (!on_gpu_ || node.type.dtype == DType::F64) return 0;
    if (sources_[id].may_be_dequantized_to_half()) return 0x1p-9;
    const bool was_short = sources_[id].is_quantized() || (node.op == Op::Convert && bits_of(operand_type(node)) <= 16);
    return node.type.dtype == DType::F32 && precision != Precision::Highest && !was_short ? 0x1p-11 : 0;
  }

  DotSlack dot_slack(const ir::Node& node) const {
    if (!ir::is_float(node.type.dtype)) return {};
    const auto& dot = node.get<ir::DotAttributes>();
    const Sources& a = sources_[node.operands[0]];
    const Sources& b = sources_[node.operands[1]];
    const Shape k_sizes = ir::pick(graph_[node.operands[0]].type.shape, dot.lhs_contracting);
    // Tensor cores truncate each term to `unit` of the running sum, which holds up to `run` terms.
    double run = static_cast<double>(std::max<int64_t>(TensorType{.shape = k_sizes}.elements(), 32));
    double unit = operand_type(node) == DType::F64 && node.type.dtype == DType::F64 ? 0x1p-51 : 0x1p-22;
    if (on_gpu_ && (a.fp8 || b.fp8) && a.is_quantized() && b.is_quantized()) {
      unit = 0x1p-13;
      if (fp8_precision_.value_or(dot.precision) != Precision::Fast) run = std::min(run, 128.0);
    }
    return {.term = std::hypot(operand_rounding(node.operands[0], dot.precision),
                               operand_rounding(node.operands[1], dot.precision)),
            .random = 3 * unit * std::sqrt(run),
            .biased = unit * run / 8};
  }

  const ir::Graph& graph_;
  bool on_gpu_;
  std::optional<Precision> fp8_precision_;
  std::vector<Sources> sources_;
  bool coarse_ = false;  // Whether functions may be accurate to a short float only.
};

}  // namespace

std::vector<Expected> expected_results(const Graph& graph, std::span<const Tensor> inputs, Device device,
                                       std::optional<Precision> fp8_precision) {
  const ir::Graph& nodes = ir_of(graph);
  eval::check_inputs(nodes, inputs);
  const Propagation propagation(nodes, device, fp8_precision);
  const std::vector<ir::NodeId> last = eval::last_uses(nodes);
  std::vector<Expected> values(nodes.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) values[nodes.parameters()[i]].value = inputs[i];
  for (ir::NodeId id = 0; id < nodes.size(); ++id) {
    if (last[id] < 0 || nodes[id].op == Op::Parameter) continue;
    std::vector<const Expected*> operands;
    for (const ir::NodeId operand : nodes[id].operands) operands.push_back(&values[operand]);
    values[id] = propagation.expected_of(nodes[id], operands);
    for (const ir::NodeId operand : nodes[id].operands) {
      if (last[operand] == id) values[operand] = {};
    }
  }
  std::vector<Expected> results;
  for (const ir::Result& result : nodes.results()) results.push_back(values[result.node]);
  return results;
}

}  // namespace fusemm::test
