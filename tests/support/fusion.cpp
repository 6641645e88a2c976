#include "tests/support/fusion.h"

#include <algorithm>

#include "backends/cpu/backend.h"
#include "compiler/task.h"
#include "eval/evaluate.h"
#include "host/memory.h"
#include "ir/public.h"
#include "passes/packing/unpack.h"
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

// A plan's buffers once its prepare steps have run. The constants are then garbage.
struct Prepared {
  Prepared(const plan::Plan& plan, const ir::Graph& graph, const Setting& setting)
      : inputs(setting.inputs.empty() ? random_inputs(graph_from(graph)) : setting.inputs) {
    for (const plan::Buffer& buffer : plan.buffers) {
      auto& bytes = memory.emplace_back(buffer.bytes, buffer.role == Role::Packed ? std::byte{0} : kGarbage);
      if (buffer.role == Role::Literal) host::write_memory(*buffer.literal, {}, bytes);
      if (buffer.role == Role::Parameter)
        host::write_memory(inputs[buffer.index], layout_of(graph, buffer.index), bytes);
      if (buffer.updates) host::write_memory(inputs[*buffer.updates], layout_of(graph, *buffer.updates), bytes);
      pointers.push_back(bytes.data());
    }
    run(plan.prepare);
    for (std::size_t id = 0; id < memory.size(); ++id) {
      if (plan.buffers[id].role == Role::Temporary || std::ranges::count(setting.constants, id) > 0)
        std::ranges::fill(memory[id], kGarbage);
    }
  }

  static const Layout& layout_of(const ir::Graph& graph, int parameter) {
    return graph[graph.parameters()[parameter]].get<ir::ParameterAttributes>().layout;
  }

  void run(const std::vector<plan::Step>& steps) const {
    for (const plan::Step& step : steps) cpu::run(step, pointers);
  }

  std::vector<Tensor> inputs;
  std::vector<std::vector<std::byte>> memory;
  std::vector<void*> pointers;
};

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
      passes::fuse(passes::simplify(graph),
                   compiler::fusion_options(plan::target_named(setting.target),
                                            {.constants = setting.constants, .precision = setting.precision}));
  plan::verify(plan);
  return plan;
}

testing::AssertionResult computes(const plan::Plan& plan, const ir::Graph& graph, const Setting& setting) {
  const Prepared prepared(plan, graph, setting);
  prepared.run(plan.steps);
  std::vector<Tensor> outputs;
  for (const auto& [node, layout] : graph.results()) {
    outputs.push_back(
        host::from_memory(graph[node].type, layout, prepared.memory[prepared.inputs.size() + outputs.size()]));
  }
  eval::overwrite_unspecified(graph, prepared.inputs, outputs);
  return matches(outputs, expected_results(graph_from(graph), prepared.inputs, Device::Cpu));
}

testing::AssertionResult unpacks(const plan::Plan& plan, const ir::Graph& graph, const Setting& setting) {
  for (const int index : setting.constants) {
    const std::optional<plan::Plan> inverse = passes::unpacking(plan, index);
    if (!inverse) return testing::AssertionFailure() << "parameter " << index << " is refused";
    plan::verify(*inverse);
    const Prepared prepared(plan, graph, setting);
    prepared.run(inverse->steps);
    const Tensor& original = prepared.inputs[index];
    if (host::from_memory(original.type(), Prepared::layout_of(graph, index), prepared.memory[index]) != original) {
      return testing::AssertionFailure() << "parameter " << index << " differs after\n" << to_string(*inverse);
    }
  }
  return testing::AssertionSuccess();
}

std::string fused(std::string_view instructions, const Setting& setting) {
  return "\n" + to_string(checked_plan(instructions, setting));
}

std::string steps(std::string_view instructions, const Setting& setting) {
  const plan::Plan plan = checked_plan(instructions, setting);
  std::vector<std::string> kinds(plan.prepare.size(), "prepare");
  for (const plan::Step& step : plan.steps) kinds.push_back(compiler::Task{step}.kind());
  return join(kinds, " ");
}

}  // namespace fusemm::test
