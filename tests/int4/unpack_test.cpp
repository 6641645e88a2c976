#include "compiler/kernels.h"
#include "compiler/memory.h"
#include "cuda/info.h"
#include "fusemm/fusemm.h"
#include "ir/public.h"
#include "tests/int4/layers.h"
#include "tests/support/fusion.h"
#include "tests/support/gpu.h"
#include "tests/support/tensors.h"

namespace fusemm::test {
namespace {

using enum DType;
using testing::HasSubstr;

PackedWeights packed(const Program& program, const std::vector<Tensor>& inputs) {
  std::vector<compiler::Memory> memory;
  std::vector<const void*> pointers;
  for (const BufferSpec& spec : program.parameters()) {
    memory.emplace_back(program.device(), spec.bytes).write(spec.encode(inputs[pointers.size()]));
    pointers.push_back(memory.back().data());
  }
  return program.pack(pointers);
}

void expect_round_trips(Device device) {
  Case dense_layer{.name = "dense", .options = {.constants = {1}}};
  const Value x = dense_layer.graph.parameter({BF16, {4, 20}});
  dense_layer.graph.output(matmul(x, dense_layer.graph.parameter({BF16, {20, 24}})));
  dense_layer.inputs = random_inputs(dense_layer.graph);
  for (Case each : {dense_layer, case_of({.n = 128}),
                    case_of({.n = 67, .k = 160, .codes = U4, .zero = U4, .ordered = true, .transposed = true})}) {
    each.options.device = device;
    const Program program = compile(each.graph, each.options);
    const PackedWeights weights = packed(program, each.inputs);
    for (const int index : each.options.constants) {
      EXPECT_TRUE(program.unpack(weights, index) == each.inputs[index]) << each.name << ", parameter " << index;
    }
  }
}

TEST(Unpack, GivesBackEveryBit) { expect_round_trips(Device::Cpu); }

TEST(GpuUnpack, GivesBackEveryBit) {
  SKIP_WITHOUT_GPU();
  expect_round_trips(Device::Cuda);
}

TEST(Unpack, InvertsHoppersLayouts) {
  for (const Case& each : tuned_cases()) {
    const Setting setting{.constants = each.options.constants, .inputs = each.inputs};
    // The graph rounds an s32 zero point to a float, and only that is packed.
    const bool is_exact = each.name.find("s32 zero") == std::string::npos;
    EXPECT_EQ(bool{unpacks(plan_of(ir_of(each.graph), setting), ir_of(each.graph), setting)}, is_exact) << each.name;
  }
}

TEST(Unpack, RefusesWhatWasNotKept) {
  Graph graph;
  const Value x = graph.parameter({F32, {4, 16}});
  const Value halved = slice(graph.parameter({F32, {16, 16}}), {0, 0}, {8, 16});
  graph.output(dense(x, halved) * exp(graph.parameter({F32, {8}})));
  const Program program = compile(graph, {.device = Device::Cpu, .constants = {1, 2}});
  const PackedWeights weights = packed(program, random_inputs(graph));
  EXPECT_THAT(error_of([&] { program.unpack(weights, 0); }), HasSubstr("not one of the program's constants"));
  EXPECT_THAT(error_of([&] { program.unpack(weights, 1); }), HasSubstr("uses only a part of it"));
  EXPECT_THAT(error_of([&] { program.unpack(weights, 2); }), HasSubstr("keeps only what is computed from it"));
  EXPECT_THAT(error_of([&] { program.unpack({}, 1); }), HasSubstr("not those that this program packs"));
}

TEST(Unpack, ItsKernelsCompile) {
  if (const auto nvrtc = cuda::library_info().at(1); !nvrtc.problem.empty()) GTEST_SKIP() << nvrtc.problem;
  const Case each = case_of({.n = 67, .k = 160, .ordered = true});
  const plan::Plan plan = plan_of(ir_of(each.graph), {.constants = each.options.constants});
  const compiler::Platform platform = compiler::platform_to_plan_for({.target = "sm_90"});
  compiler::KernelBatch batch;
  for (const int index : {1, 2}) {
    const compiler::Lowering lowering = compiler::lower(passes::unpacking(plan, index).value(), platform);
    for (const compiler::Job& job : lowering.jobs) batch.add(job.choice.leader().candidate);
  }
  for (const auto& kernel : std::move(batch).compile(platform.target)) EXPECT_TRUE(kernel.cubin) << kernel.failure;
}

}  // namespace
}  // namespace fusemm::test
