#include "backends/cudnn/backend.h"

#include <algorithm>
#include <array>

#include "backends/cudnn/launch.h"
#include "cuda/library.h"
#include "plan/library_call.h"
#include "support/text.h"

namespace fusemm::cudnn {
namespace {

constexpr int kHeuristics = 2;  // Each costs the tuner a compilation.

bool has_groups(const Graph& graph) {
  return std::ranges::count(graph.nodes, Node::Kind::Dequantize, &Node::kind) != 0;
}

bool reduces(const plan::Step& step) {
  const auto* matmul = std::get_if<plan::Matmul>(&step.work);
  return matmul != nullptr &&
         std::ranges::count(matmul->epilogue.values, plan::Value::Kind::Reduce, &plan::Value::kind) != 0;
}

/// Whether a transcendental function reaches an f32 result with no rounding to a shorter float on the way.
bool needs_exact_functions(const Graph& graph) {
  using enum ir::Op;
  constexpr std::array kFunctions{Exp, Log, Logistic, Tanh, Erf, Sin, Cos, Tan, Power};
  std::vector<bool> reaches_result(graph.tensors.size());
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const GraphTensor& output = graph.tensors[node->output];
    const bool is_wide = output.dtype == DType::F32 || output.dtype == DType::Pred;
    if (!is_wide || (output.is_virtual() && !reaches_result[node->output])) continue;
    if (std::ranges::count(kFunctions, node->op) != 0) return true;
    for (const TensorId input : node->inputs) reaches_result[input] = true;
  }
  return false;
}

/// From int4 weights of 8192x8192 on an H100, with 16 and 4096 tokens.
plan::Slowdown slowdown_of(const Graph& graph) {
  return has_groups(graph) ? plan::Slowdown{.memory = 2.9, .compute = 5.9}
                           : plan::Slowdown{.memory = 2, .compute = 1.6};
}

}  // namespace

plan::Offer offer(const plan::Request& request) {
  if (reduces(request.step)) return plan::Offer::refuse_epilogue("cuDNN does not promise that its maximum keeps NaN");
  Graph graph;
  if (auto reason = cuda::failure_of([&] { graph = make_graph(request); })) return plan::Offer::refuse(*reason);
  if (auto reason = cuda::failure_of(check_available)) return plan::Offer::refuse(*reason);
  // Its tanh errs by 1e-5 on an H100, and it promises no more of the others.
  if (needs_exact_functions(graph))
    return plan::Offer::refuse_epilogue("cuDNN's tanh and similar functions are less exact than an f32 result");

  const int64_t scratch_bytes = plan::library_scratch_bytes(std::get<plan::Matmul>(request.step.work));
  const double us = plan::library_time_us(request, slowdown_of(graph));
  plan::Offer offer;
  for (int rank = 0; rank < kHeuristics; ++rank) {
    offer.candidates.push_back({.kernel = format("cudnn_graph {} heuristic={}", describe(graph), rank),
                                .estimated_us = us * (1 + 0.5 * rank),
                                .scratch_bytes = scratch_bytes,
                                .load = [=] { return load(graph, rank, scratch_bytes); }});
  }
  return offer;
}

}  // namespace fusemm::cudnn
