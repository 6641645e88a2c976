#include "tests/passes/harness.h"

#include <algorithm>

#include "backends/cpu/backend.h"
#include "ir/memory.h"
#include "ir/public.h"
#include "plan/print.h"
#include "plan/verify.h"
#include "support/text.h"
#include "tests/support/expected.h"
#include "tests/support/tensors.h"

namespace fusemm::test {
namespace {

using Role = plan::Buffer::Role;

// NaN in every float type.
constexpr std::byte kGarbage{0xff};

std::vector<Tensor> run(const plan::Plan& plan, const ir::Graph& graph, const std::vector<int>& constants,
                        const std::vector<Tensor>& inputs) {
  std::vector<std::vector<std::byte>> memory;
  std::vector<void*> pointers;
  for (const plan::Buffer& buffer : plan.buffers) {
    auto& bytes = memory.emplace_back(buffer.bytes, buffer.role == Role::Packed ? std::byte{0} : kGarbage);
    if (buffer.role == Role::Literal) ir::write_memory(*buffer.literal, {}, bytes);
    if (buffer.role == Role::Parameter) {
      const Layout& layout = graph[graph.parameters()[buffer.index]].get<ir::ParameterAttributes>().layout;
      ir::write_memory(inputs[buffer.index], layout, bytes);
    }
    pointers.push_back(bytes.data());
  }
  for (const plan::Step& step : plan.prepare) cpu::run(step, pointers);
  for (const int constant : constants) std::ranges::fill(memory[constant], kGarbage);
  for (const plan::Step& step : plan.steps) cpu::run(step, pointers);
  std::vector<Tensor> outputs;
  for (const auto& [node, layout] : graph.results()) {
    outputs.push_back(ir::from_memory(graph[node].type, layout, memory[inputs.size() + outputs.size()]));
  }
  return outputs;
}

plan::Plan checked_plan(std::string_view instructions, const Setting& setting) {
  const ir::Graph graph = graph_of(instructions);
  plan::Plan plan = plan_of(graph, setting);
  EXPECT_TRUE(computes(plan, graph, setting)) << to_string(plan);
  return plan;
}

}  // namespace

ir::Graph graph_of(std::string_view instructions) {
  std::string text;
  for (const std::string_view type : {"f32", "bf16", "s32"}) {
    for (const std::string_view op : {"add", "maximum", "minimum"}) {
      text += format("{0}_{1} {{ a = {1}[] parameter(0) b = {1}[] parameter(1) c = {1}[] {2}(a, b) }}\n",
                     op.substr(0, 3), type, op);
    }
  }
  return ir_of(Graph::parse(format("{}ENTRY main {{{}\n}}", text, instructions)));
}

plan::Plan plan_of(const ir::Graph& graph, const Setting& setting) {
  plan::Plan plan =
      passes::fuse(passes::simplify(graph), {plan::target_named(setting.target), setting.constants, setting.precision});
  plan::verify(plan);
  return plan;
}

testing::AssertionResult computes(const plan::Plan& plan, const ir::Graph& graph, const Setting& setting) {
  const Graph whole = graph_from(graph);
  const std::vector<Tensor> inputs = random_inputs(whole);
  return matches(run(plan, graph, setting.constants, inputs), expected_results(whole, inputs, Device::Cpu));
}

std::string fused(std::string_view instructions, const Setting& setting) {
  return "\n" + to_string(checked_plan(instructions, setting));
}

std::string steps(std::string_view instructions, const Setting& setting) {
  const plan::Plan plan = checked_plan(instructions, setting);
  std::vector<std::string> kinds(plan.prepare.size(), "prepare");
  for (const plan::Step& step : plan.steps)
    kinds.emplace_back(std::holds_alternative<plan::Map>(step.work) ? "map" : "matmul");
  return join(kinds, " ");
}

}  // namespace fusemm::test
