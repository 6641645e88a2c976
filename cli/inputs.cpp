#include "cli/inputs.h"

#include <algorithm>
#include <cmath>

#include "cli/terminal.h"
#include "fusemm/files.h"
#include "host/attention.h"
#include "host/matmul.h"
#include "host/memory.h"
#include "ir/attention.h"
#include "ir/dtype.h"
#include "ir/public.h"
#include "support/text.h"

namespace fusemm::cli {
namespace {

constexpr std::int64_t kSmallestGroup = 16;

/// Scales are wide floats, and are vectors or much smaller than what they scale. A bias loses nothing by passing too.
bool may_be_scale(const TensorType& type, std::int64_t largest) {
  return ir::is_wide_float(type.dtype) && (type.shape.size() < 2 || type.elements() <= largest / kSmallestGroup);
}

bool may_be_length(const TensorType& type) {
  return ir::is_integer(type.dtype) && bits_of(type.dtype) > 8 && type.shape.size() < 2;
}

void transform(Tensor& tensor, double (*function)(double)) {
  for (std::int64_t i = 0; i < tensor.type().elements(); ++i) tensor.set(i, function(tensor.at(i)));
}

/// Gives likely values to the parameters that say where a step's work lies: counts, lengths and pages.
class Steering {
 public:
  Steering(const ir::Graph& graph, std::vector<Tensor>& inputs) : graph_(graph), inputs_(inputs) {}

  void choose() const {
    for (ir::NodeId id = 0; id < graph_.size(); ++id) {
      if (graph_[id].op == ir::Op::Dot) choose_counts(graph_[id]);
      if (ir::is_attention(graph_[id].op)) choose_lengths_and_pages(graph_[id]);
    }
  }

 private:
  void choose_counts(const ir::Node& dot) const {
    const ir::Grouped grouped = dot.get<ir::DotAttributes>().grouped;
    if (grouped == ir::Grouped::No) return;
    const bool masked = grouped == ir::Grouped::Masked;
    give(dot.operands[2], [&](int64_t n) { return host::sample_counts(n, dot.type.shape[masked ? 1 : 0], masked); });
  }

  void choose_lengths_and_pages(const ir::Node& attention) const {
    const auto operands =
        ir::AttentionOperands<ir::NodeId>::of(attention.get<ir::AttentionAttributes>(), attention.operands);
    const ir::AttentionSizes sizes = ir::attention_sizes(graph_, attention);
    if (operands.lengths) give(*operands.lengths, [&](int64_t n) { return host::sample_lengths(n, sizes.capacity()); });
    if (operands.starts)
      give(*operands.starts, [&](int64_t n) { return host::sample_lengths(n, sizes.capacity() / 4); });
    if (operands.page_table) give(*operands.page_table, [&](int64_t n) { return host::sample_pages(n, sizes.pages); });
    if (operands.query_starts) {
      give(*operands.query_starts,
           [&](int64_t n) { return host::sample_query_starts(n - 1, *sizes.packed, sizes.tokens); });
    }
  }

  /// Does nothing unless the instruction is, but for its type and shape, a parameter.
  void give(ir::NodeId id, const std::function<std::vector<int64_t>(int64_t elements)>& sample) const {
    const ir::Node* source = &graph_[id];
    while (source->op == ir::Op::Convert || source->op == ir::Op::Reshape || source->op == ir::Op::Clamp) {
      source = &graph_[source->operands[source->op == ir::Op::Clamp ? 1 : 0]];
    }
    if (source->op != ir::Op::Parameter) return;
    const std::vector<int64_t> numbers = sample(source->type.elements());
    inputs_[source->get<ir::ParameterAttributes>().index] = {source->type,
                                                             std::vector<double>(numbers.begin(), numbers.end())};
  }

  const ir::Graph& graph_;
  std::vector<Tensor>& inputs_;
};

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
  Steering(ir_of(graph), inputs).choose();
  for (std::size_t i = 0; i < inputs.size(); ++i) inputs[i] = host::as_stored(std::move(inputs[i]), layouts[i]);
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
