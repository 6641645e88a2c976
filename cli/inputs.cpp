#include "cli/inputs.h"

#include <algorithm>
#include <cmath>

#include "cli/terminal.h"
#include "fusemm/files.h"
#include "ir/groups.h"
#include "ir/memory.h"
#include "ir/public.h"
#include "support/text.h"

namespace fusemm::cli {
namespace {

constexpr std::int64_t kSmallestGroup = 16;

/// Scales are wide floats, and are vectors or much smaller than what they scale. A bias loses nothing by passing too.
bool may_be_scale(const TensorType& type, std::int64_t largest) {
  const bool is_wide_float = type.dtype >= DType::F16;
  return is_wide_float && (type.shape.size() < 2 || type.elements() <= largest / kSmallestGroup);
}

bool may_be_length(const TensorType& type) {
  return (type.dtype == DType::S32 || type.dtype == DType::S64) && type.shape.size() < 2;
}

void transform(Tensor& tensor, double (*function)(double)) {
  for (std::int64_t i = 0; i < tensor.type().elements(); ++i) tensor.set(i, function(tensor.at(i)));
}

/// Gives likely counts to each parameter that is, but for its type and shape, the counts of a grouped product.
void choose_counts(const ir::Graph& graph, std::vector<Tensor>& inputs) {
  for (ir::NodeId id = 0; id < graph.size(); ++id) {
    const ir::Node& dot = graph[id];
    if (dot.op != ir::Op::Dot || dot.get<ir::DotAttributes>().grouped == ir::Grouped::No) continue;
    const ir::Node* source = &graph[dot.operands[2]];
    while (source->op == ir::Op::Convert || source->op == ir::Op::Reshape || source->op == ir::Op::Clamp) {
      source = &graph[source->operands[source->op == ir::Op::Clamp ? 1 : 0]];
    }
    if (source->op != ir::Op::Parameter) continue;
    const bool masked = dot.get<ir::DotAttributes>().grouped == ir::Grouped::Masked;
    const std::vector<std::int64_t> counts =
        ir::sample_counts(source->type.elements(), dot.type.shape[masked ? 1 : 0], masked);
    inputs[source->get<ir::ParameterAttributes>().index] = {source->type,
                                                            std::vector<double>(counts.begin(), counts.end())};
  }
}

}  // namespace

std::vector<Tensor> random_inputs(const Graph& graph) {
  const std::vector<TensorType> types = graph.parameter_types();
  const std::vector<Layout> layouts = graph.parameter_layouts();
  std::int64_t largest = 0;
  for (const TensorType& type : types) largest = std::max(largest, type.elements());
  std::vector<Tensor> inputs;
  for (const TensorType& type : types) {
    Tensor& tensor = inputs.emplace_back(Tensor::random(type, inputs.size()));
    if (may_be_scale(type, largest)) transform(tensor, [](double x) { return 1 + std::tanh(x) / 2; });
    if (may_be_length(type)) transform(tensor, [](double x) { return 1 + std::abs(x); });
  }
  choose_counts(ir_of(graph), inputs);
  for (std::size_t i = 0; i < inputs.size(); ++i) inputs[i] = ir::as_stored(std::move(inputs[i]), layouts[i]);
  return inputs;
}

std::vector<Tensor> read_inputs(const std::string& path, const Graph& graph) {
  std::map<std::string, Tensor> tensors = load_tensors(path);
  std::vector<Tensor> inputs;
  for (const TensorType& type : graph.parameter_types()) {
    const std::string name = format("arg{}", inputs.size());
    auto entry = tensors.extract(name);
    if (!entry) fail("{}: {} is missing; the program expects {}", path, name, to_string(type));
    inputs.push_back(fit_tensor(std::move(entry.mapped()), type, format("{}: {}", path, name)));
  }
  if (!tensors.empty()) {
    fail("{}: '{}' is surplus; the program takes {}", path, tensors.begin()->first,
         counted(inputs.size(), "parameter"));
  }
  return inputs;
}

}  // namespace fusemm::cli
