#include "fusemm/program.h"

#include <set>
#include <thread>

#include "compiler/memory.h"
#include "cuda/device.h"
#include "cuda/info.h"
#include "cuda/jit.h"
#include "cuda/stream.h"
#include "fusemm/quantized.h"
#include "tests/compiler/fixtures.h"

namespace fusemm::compiler {
namespace {

/// A caller's buffers for one program, each at an address that is no more aligned than its layout promises.
class Buffers {
 public:
  Buffers(const Program& program, std::span<const Tensor> tensors) : program_(program) {
    for (const BufferSpec& spec : program.parameters()) inputs.push_back(allocate(spec));
    for (const BufferSpec& spec : program.results()) outputs.push_back(allocate(spec));
    for (std::size_t i = 0; i < tensors.size(); ++i) set_input(i, tensors[i]);
  }

  void set_input(std::size_t i, const Tensor& tensor) const {
    const BufferSpec& spec = program_.parameters()[i];
    memory_[i].write(spec.encode(tensor), spec.layout.alignment);
  }

  void free_input(std::size_t i) {
    memory_[i].fill(kPoison);
    memory_[i] = {};
    inputs[i] = nullptr;
  }

  std::vector<Tensor> results() const {
    std::vector<Tensor> tensors;
    for (const BufferSpec& spec : program_.results()) {
      const std::vector<std::byte> bytes = memory_[inputs.size() + tensors.size()].read();
      tensors.push_back(spec.decode(std::span(bytes).subspan(spec.layout.alignment)));
    }
    return tensors;
  }

  std::vector<const void*> inputs;
  std::vector<void*> outputs;

 private:
  std::byte* allocate(const BufferSpec& spec) {
    memory_.push_back(filled_memory(program_.device(), spec.layout.alignment + spec.bytes, kPoison));
    return memory_.back().data() + spec.layout.alignment;
  }

  Program program_;
  std::vector<Memory> memory_;
};

class Running : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (GetParam() == Device::Cpu) return;
    SKIP_WITHOUT_GPU();
  }

  static Program build(const Graph& graph, std::vector<int> constants = {}) {
    Program program = compile(graph, {.device = GetParam(), .constants = std::move(constants)});
    EXPECT_THAT(program.explanation().warnings, testing::IsEmpty());
    return program;
  }

  static void expect_runs(const Graph& graph, std::vector<int> constants = {}) {
    const Program program = build(graph, std::move(constants));
    SCOPED_TRACE(program.explanation().text());
    const std::vector<Tensor> inputs = random_inputs(graph);
    const Buffers buffers(program, inputs);
    const Workspace workspace(program);
    const RunContext context = workspace.context(nullptr, program.pack(buffers.inputs));
    program.run(buffers.inputs, buffers.outputs, context);
    synchronize(GetParam(), nullptr);
    expect_right(graph, inputs, buffers.results());
  }

 private:
  PrivateTuningFile no_records_;
};

INSTANTIATE_TEST_SUITE_P(Cpu, Running, testing::Values(Device::Cpu));
INSTANTIATE_TEST_SUITE_P(Gpu, Running, testing::Values(Device::Cuda));

TEST_P(Running, TensorsInAndOut) {
  const Graph graph = fp8_layer(5, 128, 256);
  const std::vector<Tensor> inputs = random_inputs(graph);
  expect_right(graph, inputs, build(graph, {1}).run(inputs));
}

TEST_P(Running, ChainThatReusesItsTemporaries) { expect_runs(chain(8, 6)); }

TEST_P(Running, MisalignedPointersAndStridedViews) {
  expect_runs(dense_layer(7, 40, 64, {.strides = {67, 1}, .alignment = 2}, {.strides = {1, 9}, .alignment = 2}));
}

TEST_P(Running, EmptyMatmuls) {
  expect_runs(dense_layer(0, 16, 16), {1});
  expect_runs(dense_layer(8, 0, 16), {1});
  expect_runs(dense_layer(8, 16, 0), {1});
}

TEST_P(Running, Literals) {
  Graph graph;
  const Value x = graph.parameter({DType::BF16, {8, 64}});
  const Value w = graph.constant(Tensor::random({DType::BF16, {64, 64}}, 7));
  const Value bias = graph.constant(Tensor::random({DType::F32, {64}}, 8));
  graph.output(convert(maximum(project(x, w) + bias, 0), DType::BF16));
  expect_runs(graph);
}

TEST_P(Running, OnePackingServesEveryTokenCount) {
  const std::vector<Graph> graphs{fp8_layer(5, 128, 256), fp8_layer(1, 128, 256), fp8_layer(200, 128, 256)};
  std::vector<Program> programs;
  for (const Graph& graph : graphs) programs.push_back(build(graph, {1, 2}));
  const Workspace workspace(programs);
  const PackedWeights weights = programs[0].pack(Buffers(programs[0], random_inputs(graphs[0])).inputs);
  EXPECT_LT(weights.bytes(), 2 * 128 * 256);

  for (std::size_t i = 0; i < graphs.size(); ++i) {
    SCOPED_TRACE(programs[i].explanation().text());
    const std::vector<Tensor> inputs = random_inputs(graphs[i]);
    Buffers buffers(programs[i], inputs);
    buffers.free_input(1);
    buffers.free_input(2);
    programs[i].run(buffers.inputs, buffers.outputs, workspace.context(nullptr, weights));
    synchronize(GetParam(), nullptr);
    expect_right(graphs[i], inputs, buffers.results());
  }
}

TEST_P(Running, PackedWeightsMayLieInTheCallersMemory) {
  const Graph graph = fp8_layer(5, 128, 256);
  const Program packer = build(fp8_layer(200, 128, 256), {1});
  const Program program = build(graph, {1});
  EXPECT_EQ(program.packing(), packer.packing());
  EXPECT_NE(program.packing(), build(graph, {1, 2}).packing());

  const std::vector<Tensor> inputs = random_inputs(graph);
  Buffers buffers(program, inputs);
  const Memory memory = filled_memory(GetParam(), packer.packed_bytes(), kPoison);
  EXPECT_EQ(packer.pack_into(buffers.inputs, memory.data()).bytes(), memory.size());
  buffers.free_input(1);
  const Workspace workspace(program);
  program.run(buffers.inputs, buffers.outputs, workspace.context(nullptr, program.adopt(memory.data())));
  synchronize(GetParam(), nullptr);
  expect_right(graph, inputs, buffers.results());

  EXPECT_THAT([&] { program.adopt(memory.data() + 8); }, FailsWith("must be a multiple of"));
  EXPECT_THAT([&] { program.adopt(nullptr); }, FailsWith("is null"));
}

/// `count` int4 layers of one shape, one after another. Parameter 0 is x, and each weight's codes, scale and offset
/// follow, in this order or backwards.
Graph int4_chain(int64_t m, int count, bool backwards = false) {
  Graph graph;
  Value x = graph.parameter({DType::BF16, {m, 256}});
  for (int layer = 0; layer < count; ++layer) {
    std::vector<TensorType> types{{DType::S4, {256, 256}}, {DType::BF16, {256, 2}}, {DType::BF16, {256, 2}}};
    if (backwards) std::ranges::reverse(types);
    std::vector<Value> parts;
    for (const TensorType& type : types) parts.push_back(graph.parameter(type));
    if (backwards) std::ranges::reverse(parts);
    x = linear(x, {.codes = parts[0], .scale = parts[1], .offset = parts[2]}, {.result_type = DType::F32});
    x = convert(tanh(x / 256), DType::BF16);
  }
  graph.output(x);
  return graph;
}

TEST_P(Running, WeightsPackedAloneServeAProgramOfSeveral) {
  const Program packer = build(int4_chain(16, 1), {1, 2, 3});
  const Graph graph = int4_chain(5, 3, /*backwards=*/true);
  const Program program = compile(graph, {.device = GetParam(), .weights = {{3, 2, 1}, {6, 5, 4}, {9, 8, 7}}});
  ASSERT_EQ(program.weights().size(), 3);
  for (const WeightSpec& weight : program.weights()) EXPECT_EQ(weight.packing, packer.packing());

  std::vector<Tensor> inputs = random_inputs(graph);
  std::copy_n(inputs.begin() + 1, 3, inputs.begin() + 7);
  const auto pack_alone = [&](int last) {
    const std::vector parts{Tensor({DType::BF16, {16, 256}}), inputs[last], inputs[last - 1], inputs[last - 2]};
    return packer.pack(Buffers(packer, parts).inputs);
  };
  const PackedWeights outer = pack_alone(3);
  Buffers buffers(program, inputs);
  for (int constant = 1; constant <= 9; ++constant) buffers.free_input(constant);
  const Workspace workspace(program);
  const RunContext context = workspace.context(nullptr, {outer, pack_alone(6), outer});
  program.run(buffers.inputs, buffers.outputs, context);
  synchronize(GetParam(), nullptr);
  expect_right(graph, inputs, buffers.results());
  EXPECT_EQ(program.unpack(context.weights, 6), inputs[6]);
  EXPECT_EQ(context.weights.bytes(), program.packed_bytes());
}

TEST_P(Running, OneHandleMayHoldSeveralWeights) {
  const Graph graph = int4_chain(5, 2);
  const Program program = compile(graph, {.device = GetParam(), .weights = {{1, 2, 3}, {4, 5, 6}}});
  const std::vector<Tensor> inputs = random_inputs(graph);
  expect_right(graph, inputs, program.run(inputs));

  const Buffers buffers(program, inputs);
  const Memory memory(GetParam(), program.packed_bytes());
  program.pack_into(buffers.inputs, memory.data());
  const std::array<const void*, 2> each{memory.data(), memory.data() + program.weights()[0].packed_bytes};
  const Workspace workspace(program);
  program.run(buffers.inputs, buffers.outputs, workspace.context(nullptr, program.adopt(each)));
  synchronize(GetParam(), nullptr);
  expect_right(graph, inputs, buffers.results());
  EXPECT_THAT([&] { program.adopt(std::span(each).first(1)); }, FailsWith("the program has 2 weights, but 1 came"));
}

TEST_P(Running, TwoThreadsOnTwoStreams) {
  const Graph graph = fp8_layer(5, 128, 256);
  const Program program = build(graph, {1});
  const PackedWeights weights = program.pack(Buffers(program, random_inputs(graph)).inputs);
  const auto work = [&](int seed) {
    std::vector<Tensor> inputs = random_inputs(graph);
    inputs[0] = Tensor::random(inputs[0].type(), seed);
    const Buffers buffers(program, inputs);
    const Workspace workspace(program);
    std::optional<cuda::Stream> stream;
    const RunContext context =
        workspace.context(GetParam() == Device::Cuda ? stream.emplace().get() : nullptr, weights);
    for (int i = 0; i < 50; ++i) program.run(buffers.inputs, buffers.outputs, context);
    synchronize(GetParam(), context.stream);
    expect_right(graph, inputs, buffers.results());
  };
  const std::jthread other([&] { EXPECT_NO_THROW(work(100)); });
  work(200);
}

TEST(GpuProgram, IsCapturedAndReplayedOnNewInputs) {
  SKIP_WITHOUT_GPU();
  const Graph graph = fp8_layer(5, 128, 256);
  const Program program = compile(graph, {.constants = {1}});
  SCOPED_TRACE(program.explanation().text());
  std::vector<Tensor> inputs = random_inputs(graph);
  const Buffers buffers(program, inputs);
  const Workspace workspace(program);
  const PackedWeights weights = program.pack(buffers.inputs);

  const cuda::CapturedGraph captured([&](void* stream) {
    EXPECT_THAT([&] { program.pack(buffers.inputs, stream); }, FailsWith("being captured"));
    program.run(buffers.inputs, buffers.outputs, workspace.context(stream, weights));
  });
  // Ever smaller inputs show an amax that is left over from the replay before.
  for (const double deviation : {4.0, 1.0, 0.25}) {
    inputs[0] = Tensor::random(inputs[0].type(), 3, deviation);
    buffers.set_input(0, inputs[0]);
    captured.launch(nullptr);
    cuda::synchronize(nullptr);
    expect_right(graph, inputs, buffers.results());
  }
  std::vector<std::byte> state(program.state_bytes());
  cuda::download(state, workspace.context().state);
  EXPECT_THAT(state, testing::Each(std::byte{}));
}

TEST(GpuProgram, WarmStartCompilesNothing) {
  SKIP_WITHOUT_GPU();
  const Options options{.constants = {1}, .backend = "native"};
  EXPECT_FALSE(precompile(fp8_layer(5, 128, 256), options).empty());
  const int64_t before = cuda::compilation_count();
  compile(fp8_layer(5, 128, 256), options);
  compile(fp8_layer(7, 128, 256), options);
  EXPECT_EQ(cuda::compilation_count(), before);
}

TEST(Precompile, NeedsNoGpuAndReturnsEachKernelOnce) {
  for (const cuda::LibraryInfo& library : cuda::library_info()) {
    if (library.name == "NVRTC" && library.version.empty()) GTEST_SKIP() << library.problem;
  }
  const std::vector<Graph> graphs{chain(8, 3), chain(8, 5)};
  const Options options{.target = "sm_80", .backend = "native"};
  Progress last;
  const std::vector<CompiledKernel> kernels = precompile(graphs, options, [&](const Progress& now) { last = now; });
  ASSERT_EQ(kernels.size(), 1);
  EXPECT_THAT(kernels[0].source, testing::HasSubstr(kernels[0].name));
  EXPECT_THAT(kernels[0].log, testing::HasSubstr("registers"));
  EXPECT_THAT(kernels[0].cubin, testing::StartsWith("\177ELF"));
  EXPECT_EQ(last.done, 1);
  EXPECT_EQ(last.total, 1);

  const int64_t before = cuda::compilation_count();
  precompile(graphs[0], options);
  EXPECT_EQ(cuda::compilation_count(), before);
}

TEST(Precompile, OneTokenCountWarmsItsWholeBucket) {
  for (const cuda::LibraryInfo& library : cuda::library_info()) {
    if (library.name == "NVRTC" && library.version.empty()) GTEST_SKIP() << library.problem;
  }
  const Options options{.target = "sm_90", .use_tuning_records = false};
  const auto layer = [](int64_t m) {
    Graph graph;
    const Value x = graph.parameter({DType::BF16, {m, 4096}});
    graph.output(dense(x, graph.parameter({DType::BF16, {6144, 4096}})));
    return graph;
  };
  ASSERT_THAT(precompile(layer(384), options), testing::IsEmpty()) << "a library is meant to lead at this count";

  const int64_t before = cuda::compilation_count();
  Options native = options;
  native.backend = "native";
  std::set<std::string> sources;
  for (int64_t m = 272; m <= 512; m += 16) {
    const std::vector<CompiledKernel> kernels = precompile(layer(m), native);
    ASSERT_EQ(kernels.size(), 1) << m;
    sources.insert(kernels[0].source);
  }
  EXPECT_GT(sources.size(), 1);
  EXPECT_EQ(cuda::compilation_count(), before);
}

class BadRun : public testing::Test {
 protected:
  auto running() {
    return [this] { program.run(buffers.inputs, buffers.outputs, context); };
  }

  const Graph graph = chain(8, 3);
  const Program program = compile(graph, {.device = Device::Cpu, .constants = {1}});
  Buffers buffers{program, random_inputs(graph)};
  const Workspace workspace{program};
  RunContext context = workspace.context(nullptr, program.pack(buffers.inputs));
};

TEST_F(BadRun, WrongCounts) {
  buffers.outputs.clear();
  EXPECT_THAT(running(), FailsWith("run: the program has 1 result, but 0 came"));
  buffers.inputs.pop_back();
  EXPECT_THAT(running(), FailsWith("run: the program has 4 parameters, but 3 came"));
}

TEST_F(BadRun, NullPointers) {
  buffers.inputs[1] = buffers.inputs[2] = nullptr;
  EXPECT_THAT(running(), FailsWith("run: parameter 2 (bf16[64,64]) is null"));
  EXPECT_THAT([&] { program.pack(buffers.inputs); }, FailsWith("pack: parameter 1 (bf16[64,64]) is null"));
}

TEST_F(BadRun, MisalignedPointerSaysWhatToDeclare) {
  buffers.outputs[0] = static_cast<char*>(buffers.outputs[0]) + 4;
  EXPECT_THAT(running(), FailsWith("declare it with Layout{.alignment = 4}"));
  buffers.outputs[0] = static_cast<char*>(buffers.outputs[0]) + 1;
  EXPECT_THAT(running(), FailsWith("a multiple of the element's size"));
}

TEST_F(BadRun, WorkspaceThatIsMisalignedMissingOrSmall) {
  context.workspace = static_cast<char*>(context.workspace) + 16;
  EXPECT_THAT(running(), FailsWith("the address of the workspace must be a multiple of 256"));
  context.workspace = nullptr;
  EXPECT_THAT(running(), FailsWith("the workspace is null"));
  context.workspace_bytes = 100;
  EXPECT_THAT(running(), FailsWith("the workspace has 100 bytes, and the program needs 2048"));
}

TEST_F(BadRun, WeightsThatAreMissingOrAnotherProgramsOwn) {
  context.weights = {};
  EXPECT_THAT(running(), FailsWith("Program::pack"));
  context.weights = compile(graph, {.device = Device::Cpu, .constants = {1, 2}}).pack(buffers.inputs);
  EXPECT_FALSE(program.accepts(context.weights));
  EXPECT_THAT(running(), FailsWith("packed by a program with"));
}

TEST_F(BadRun, TheWeightThatDoesNotFitIsNamed) {
  const Program two = compile(graph, {.device = Device::Cpu, .weights = {{1}, {2, 3}}});
  const PackedWeights one = context.weights;
  const auto running_with = [&](const PackedWeights& weights) {
    return [&, weights] { two.run(buffers.inputs, buffers.outputs, workspace.context(nullptr, weights)); };
  };
  EXPECT_THAT(running_with(one), FailsWith("run: the program has 2 weights, but 1 came"));
  EXPECT_THAT(running_with({one, PackedWeights()}), FailsWith("the handle of weight 1 is empty"));
  EXPECT_THAT(running_with({one, one}), FailsWith("weight 1 was packed by a program with"));
  EXPECT_FALSE(two.accepts({one, one}));
}

TEST_F(BadRun, TensorOfAnotherType) {
  std::vector<Tensor> inputs = random_inputs(graph);
  inputs[0] = Tensor({DType::F32, {8, 64}});
  EXPECT_THAT([&] { program.run(inputs); }, FailsWith("parameter 0 is bf16[8,64], but its tensor is f32[8,64]"));
  EXPECT_THAT([&] { program.parameters()[0].encode(inputs[0]); }, FailsWith("the buffer holds bf16[8,64]"));
  EXPECT_THAT([&] { program.results()[0].decode({}); }, FailsWith("needs 1024"));
}

TEST(Compile, RefusesBadOptions) {
  const auto compiling = [](Options options) { return [=] { compile(dense_layer(4, 8, 8), options); }; };
  EXPECT_THAT(compiling({.constants = {3}}), FailsWith("constant 3 is not a parameter"));
  EXPECT_THAT(compiling({.weights = {{1}, {3}}}), FailsWith("constant 3 is not a parameter"));
  EXPECT_THAT(compiling({.weights = {{1}, {2, 1}}}), FailsWith("parameter 1 is listed twice"));
  EXPECT_THAT(compiling({.constants = {1}, .weights = {{2}}}), FailsWith("both constants and weights"));
  EXPECT_THAT(compiling({.backend = "cutlass"}), FailsWith("the back ends are native, cublaslt, cudnn, cpu"));
  EXPECT_THAT(compiling({.target = "sm_9"}), FailsWith("unknown target 'sm_9'"));
  EXPECT_THAT(compiling({.cudnn_fusion_level = 3}), FailsWith("it must be 0, 1 or 2"));
  EXPECT_THAT(compiling({.device = Device::Cpu, .target = "sm_90"}), FailsWith("contradicts"));
  EXPECT_THAT(compiling({.device = Device::Cpu, .backend = "native"}), FailsWith("does not run on the CPU"));
}

TEST(Compile, RefusesWeightsThatArePreparedTogether) {
  Graph graph;
  const Value x = graph.parameter({DType::BF16, {8, 64}});
  const Value w = graph.parameter({DType::BF16, {64, 64}});
  graph.output(project(x, w + graph.parameter(w.type())));
  EXPECT_THAT([&] { explain(graph, {.weights = {{1}, {2}}}); }, FailsWith("weights 0 and 1 cannot be packed apart"));
  EXPECT_EQ(explain(graph, {.weights = {{1, 2}}}).steps.size(), 1);
}

TEST(Run, ABroadcastLayoutTakesOnlyTensorsThatFitIt) {
  Graph graph;
  graph.output(graph.parameter({DType::F32, {2, 2}}, {.strides = {0, 1}}) * 2);
  const Program program = compile(graph, {.device = Device::Cpu});
  const auto matrix = [](std::vector<double> values) { return std::vector{Tensor({DType::F32, {2, 2}}, values)}; };
  EXPECT_EQ(program.run(matrix({1, 2, 1, 2})), matrix({2, 4, 2, 4}));
  EXPECT_THAT([&] { program.run(matrix({1, 2, 3, 4})); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("in the same place")));
}

TEST(Compile, WithoutAGpuOnlyAutoFallsBack) {
  if (!cuda::unavailable_reason()) GTEST_SKIP() << "there is a GPU";
  const Graph graph = dense_layer(4, 8, 8);
  EXPECT_EQ(compile(graph).device(), Device::Cpu);
  EXPECT_THAT([&] { compile(graph, {.device = Device::Cuda}); }, FailsWith("needs a GPU"));
  EXPECT_THAT([&] { compile(graph, {.target = "sm_90"}); }, FailsWith("needs a GPU"));
  EXPECT_THAT([&] { compile(graph, {.backend = "cudnn"}); }, FailsWith("needs a GPU"));
}

}  // namespace
}  // namespace fusemm::compiler
