#include <cmath>
#include <random>

#include "compiler/kernels.h"
#include "compiler/memory.h"
#include "fusemm/fusemm.h"
#include "ir/public.h"
#include "passes/packing/unpack.h"
#include "support/parallel.h"
#include "tests/int4/constants.h"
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

// Fills the constants with values that no other type holds, subnormals among them. Orders and NaNs stay out.
std::vector<Case> with_any_bits(std::vector<Case> cases) {
  std::minstd_rand random;
  for (Case& each : cases) {
    for (const int index : each.options.constants) {
      Tensor& tensor = each.inputs[index];
      const auto& [dtype, shape] = tensor.type();
      if (bits_of(dtype) < 8 || (ir::is_integer(dtype) && shape.size() == 1)) continue;
      for (std::byte& byte : tensor.bytes()) byte = static_cast<std::byte>(random() >> 8);
      for (int64_t i = 0; i < tensor.type().elements(); ++i) {
        if (std::isnan(tensor.at(i))) tensor.set(i, -0.0);
      }
    }
  }
  return cases;
}

void expect_round_trips(Device device) {
  Case dense_layer{.name = "dense", .options = {.constants = {1}}};
  const Value x = dense_layer.graph.parameter({BF16, {4, 20}});
  dense_layer.graph.output(matmul(x, dense_layer.graph.parameter({BF16, {20, 24}})));
  dense_layer.inputs = random_inputs(dense_layer.graph);
  std::vector<Case> cases = layers_of_every_constant();
  cases.push_back(dense_layer);
  cases.push_back(case_of({.n = 67, .k = 160, .codes = U4, .zero = U4, .ordered = true, .transposed = true}));
  cases = with_any_bits(std::move(cases));
  parallel_for(std::ssize(cases), 1, [&](int64_t i, int64_t /*end*/) {
    const Case& each = cases[i];
    const auto round_trip = [&] {
      const Program program = compile(each.graph, {.device = device, .constants = each.options.constants});
      const PackedWeights weights = packed(program, each.inputs);
      for (const int index : each.options.constants) {
        EXPECT_TRUE(program.unpack(weights, index) == each.inputs[index]) << each.name << ", parameter " << index;
      }
    };
    EXPECT_EQ(error_of(round_trip), "no error") << each.name;
  });
}

TEST(Unpack, GivesBackEveryBit) { expect_round_trips(Device::Cpu); }

TEST(GpuUnpack, GivesBackEveryBit) {
  SKIP_WITHOUT_GPU();
  expect_round_trips(Device::Cuda);
}

TEST(Unpack, InvertsHoppersLayouts) {
  for (const Case& each : tuned_cases()) {
    const Setting setting{.constants = each.options.constants, .inputs = each.inputs};
    EXPECT_TRUE(unpacks(plan_of(ir_of(each.graph), setting), ir_of(each.graph), setting)) << each.name;
  }
}

TEST(Unpack, InvertsHoppersLayoutsOfEveryConstant) {
  for (const Case& each : with_any_bits(layers_of_every_constant())) {
    const Setting setting{.constants = each.options.constants, .inputs = each.inputs};
    EXPECT_TRUE(unpacks(plan_of(ir_of(each.graph), setting), ir_of(each.graph), setting)) << each.name;
  }
}

void expect_right_results(Device device) {
  std::vector<Case> cases = layers_of_every_constant();
  for (Case& each : cases) each.options.device = device;
  expect_all_match_reference(cases);
}

TEST(Unpack, ConstantsOfEveryTypeAreReadAsTheyAreKept) { expect_right_results(Device::Cpu); }

TEST(GpuUnpack, ConstantsOfEveryTypeAreReadAsTheyAreKept) {
  SKIP_WITHOUT_GPU();
  expect_right_results(Device::Cuda);
}

TEST(Unpack, NothingIsKeptTwiceOrWider) {
  for (const Case& each : layers_of_every_constant()) {
    const plan::Plan plan = plan_of(ir_of(each.graph), {.constants = each.options.constants});
    int64_t given = 0, kept = 0;
    for (const int index : each.options.constants) {
      // The tuned kernels want a scalar once for each row.
      given += plan.buffers[index].bytes * (each.inputs[index].type().shape.empty() ? 256 : 1);
    }
    for (const plan::Buffer& buffer : plan.buffers)
      kept += buffer.role == plan::Buffer::Role::Packed ? buffer.bytes : 0;
    EXPECT_LE(kept, given) << each.name;
  }
}

TEST(Unpack, SaysWhenAProgramPacksNothing) {
  const Case full = case_of({}), empty = case_of({.m = 0});
  const Options options{.device = Device::Cpu, .constants = full.options.constants};
  const Program program = compile(empty.graph, options);
  for (const PackedWeights& weights :
       {packed(program, empty.inputs), packed(compile(full.graph, options), full.inputs)}) {
    EXPECT_THAT(error_of([&] { program.unpack(weights, 1); }), HasSubstr("no element of a result depends on it"));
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
  SKIP_WITHOUT_NVRTC();
  std::vector<Case> cases = layers_of_every_constant();
  std::erase_if(cases, [](const Case& each) { return each.name != "words, ordered"; });
  cases.push_back(case_of({.n = 67, .k = 160, .zero = S64, .ordered = true}));
  const compiler::Platform platform = compiler::platform_to_plan_for({.target = "sm_90"});
  compiler::KernelBatch batch;
  for (const Case& each : cases) {
    const plan::Plan plan = plan_of(ir_of(each.graph), {.constants = each.options.constants});
    for (const int index : each.options.constants) {
      const compiler::Lowering lowering = compiler::lower(passes::unpacking(plan, index).value(), platform);
      for (const compiler::Job& job : lowering.jobs) batch.add(job.choice.best().candidate);
    }
  }
  for (const auto& kernel : std::move(batch).compile(platform.target)) EXPECT_TRUE(kernel.cubin) << kernel.failure;
}

}  // namespace
}  // namespace fusemm::test
