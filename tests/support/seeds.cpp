#include "tests/support/seeds.h"

#include <algorithm>
#include <cmath>

#include "eval/evaluate.h"
#include "ir/public.h"
#include "support/environment.h"
#include "tests/support/tensors.h"

namespace fusemm::test {

std::vector<int> seeds(int end, int step) {
  std::vector<int> range;
  for (const std::string& part : environment_list("FUSEMM_TEST_SEEDS", ":")) range.push_back(std::stoi(part));
  if (range.empty()) range = {0, end, step};
  if (range.size() == 1) range = {0, range[0]};
  step = range.size() > 2 ? std::max(range[2], 1) : 1;
  std::vector<int> all;
  for (int seed = range[0]; seed < range[1]; seed += step) all.push_back(seed);
  return all;
}

bool overflows_f16(ir::Graph graph) {
  const auto given = std::ssize(graph.results());
  for (ir::NodeId id = 0; id < graph.size(); ++id) {
    const ir::Op op = graph[id].op;
    const bool rounds = op == ir::Op::Convert || (op >= ir::Op::Add && op <= ir::Op::Divide);
    if (rounds && graph[id].type.dtype == DType::F16) graph.add_result(id);
  }
  const std::vector<Tensor> results = eval::evaluate(graph, random_inputs(graph_from(graph)));
  return std::any_of(results.begin() + given, results.end(), [](const Tensor& result) {
    return std::ranges::any_of(values_of(result), [](double value) { return std::isinf(value); });
  });
}

}  // namespace fusemm::test
