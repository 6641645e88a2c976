#include "tests/support/tensors.h"

#include <cmath>
#include <random>

#include "eval/elements.h"
#include "host/memory.h"

namespace fusemm::test {

Tensor tensor_of(const TensorType& type, const std::vector<double>& values) { return {type, values}; }

std::vector<double> values_of(const Tensor& tensor) {
  std::vector<double> values(tensor.type().elements());
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = tensor.at(i);
  return values;
}

Tensor uniform(const TensorType& type, std::uint64_t seed, double low, double high) {
  return eval::generate(type, [&](int64_t first, std::span<host::Lane> lanes) {
    std::mt19937_64 random((seed << 40) + first);
    for (host::Lane& lane : lanes) {
      const double unit = static_cast<double>(random() >> 11) * 0x1p-53;
      lane.real = low + (ir::is_float(type.dtype) ? unit * (high - low) : std::floor(unit * (high - low + 1)));
    }
    host::convert_lanes(lanes, DType::F64, type.dtype);
  });
}

std::vector<Tensor> random_inputs(const Graph& graph, std::uint64_t seed) {
  std::vector<Tensor> inputs;
  const std::vector<Layout> layouts = graph.parameter_layouts();
  for (const TensorType& type : graph.parameter_types()) {
    inputs.push_back(host::as_stored(Tensor::random(type, (seed << 16) + inputs.size()), layouts[inputs.size()]));
  }
  return inputs;
}

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

}  // namespace fusemm::test
