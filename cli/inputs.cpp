#include "cli/inputs.h"

#include <algorithm>
#include <cmath>

#include "cli/terminal.h"
#include "fusemm/files.h"
#include "ir/memory.h"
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
    tensor = ir::as_stored(std::move(tensor), layouts[inputs.size() - 1]);
  }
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
