#include "eval/check.h"

#include "eval/evaluate.h"

namespace fusemm::eval {
namespace {

using ir::NodeId;
using ir::Op;

// The same graph with F32 for every F16 and BF16 between its parameters and its results.
ir::Graph without_short_roundings(const ir::Graph& graph) {
  ir::Graph wide;
  const auto as = [&](NodeId id, DType dtype) {
    const TensorType type{dtype, wide[id].type.shape};
    return wide[id].type == type ? id : wide.add({.op = Op::Convert, .type = type, .operands = {id}});
  };
  std::vector<NodeId> renamed;
  for (NodeId id = 0; id < graph.size(); ++id) {
    ir::Node node = graph[id];
    const DType dtype = ir::is_half(node.type.dtype) ? DType::F32 : node.type.dtype;
    const bool keeps_types = node.operands.empty() || node.op == Op::Bitcast || ir::is_attention(node.op);
    for (NodeId& operand : node.operands) {
      operand = keeps_types ? as(renamed[operand], graph[operand].type.dtype) : renamed[operand];
    }
    if (!keeps_types) node.type.dtype = dtype;
    renamed.push_back(as(wide.add(std::move(node)), dtype));
  }
  for (const ir::Result& result : graph.results()) {
    wide.add_result(as(renamed[result.node], graph[result.node].type.dtype));
  }
  return wide;
}

}  // namespace

Checker::Checker(const ir::Graph& graph, std::span<const Tensor> inputs)
    : graph_(graph), inputs_(inputs), expected_(evaluate(graph, inputs)) {}

std::vector<Verdict> Checker::judge(std::vector<Tensor> results) {
  overwrite_unspecified(graph_, inputs_, results);
  std::vector<Verdict> verdicts;
  for (std::size_t i = 0; i < results.size(); ++i) {
    Verdict verdict{compare(results[i], expected_[i]), default_tolerance(results[i].type().dtype)};
    verdict.is_excused = !verdict.holds() && verdict.comparison.mismatched_non_finites == 0 &&
                         is_as_exact_as_the_reference(results[i], i, verdict.tolerance);
    verdicts.push_back(verdict);
  }
  return verdicts;
}

// Fusion may skip any of the roundings, so the reference's own distance from a run with none is the measure. A program
// that keeps other roundings errs about as much, but not by the same numbers.
bool Checker::is_as_exact_as_the_reference(const Tensor& result, std::size_t index, double tolerance) {
  constexpr double kMargin = 1.5;
  if (!unrounded_) unrounded_ = evaluate(without_short_roundings(graph_), inputs_);
  const Comparison reference = compare(expected_[index], (*unrounded_)[index]);
  Comparison own = compare(result, (*unrounded_)[index]);
  if (own.relative_error <= kMargin * reference.relative_error) own.relative_error = 0;
  if (own.worst_error <= kMargin * reference.worst_error) own.worst_error = 0;
  return own.within(tolerance);
}

}  // namespace fusemm::eval
