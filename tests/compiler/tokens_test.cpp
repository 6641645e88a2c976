// Runs that take fewer tokens than their program was planned for.

#include "compiler/tokens.h"

#include <cstring>
#include <deque>
#include <map>
#include <set>

#include "compiler/memory.h"
#include "fusemm/quantized.h"
#include "ir/layout.h"
#include "ir/public.h"
#include "support/parallel.h"
#include "support/text.h"
#include "tests/compiler/fixtures.h"
#include "tests/support/guarded.h"

namespace fusemm::compiler {
namespace {

using enum DType;
using testing::ElementsAre;
using Bytes = std::vector<std::byte>;

constexpr int64_t kWidth = 512;

enum class Weights : std::uint8_t { Plain, Int4, Int4Zeros, Int4Ordered, Fp8Rows, Fp8Blocks };
enum class Input : std::uint8_t { Plain, Rows, Blocks, Static };
enum class Tail : std::uint8_t { None, Gate, Residual, Requantized };

struct Sample {
  std::string name;
  Graph graph;
  Options options{.use_tuning_records = false};
};

/// Parameter 0 is x.
struct Layer {
  Weights weights = Weights::Plain;
  Input input = Input::Plain;
  Tail tail = Tail::None;
  int64_t n = 256;

  Sample at(int64_t m) const {
    Sample sample{format("weights {}, input {}, tail {}, {} x {}", static_cast<int>(weights), static_cast<int>(input),
                         static_cast<int>(tail), m, n)};
    Graph& graph = sample.graph;
    const Value x = graph.parameter({BF16, {m, kWidth}});
    const LinearOptions options{.bias = graph.parameter({BF16, {n}}), .result_type = F32};
    Value y = weights == Weights::Plain ? dense(x, constant(sample, BF16, {n, kWidth}), {.bias = options.bias})
              : input == Input::Plain   ? linear(x, quantized_weights(sample), options)
                                        : linear(quantized_input(graph, x), quantized_weights(sample), options);
    if (tail == Tail::Gate) y = glu(y, Activation::Silu);
    if (tail == Tail::Residual) y = y + graph.parameter(y.type());
    if (tail != Tail::Requantized) {
      graph.output(convert(y, BF16));
      return sample;
    }
    const QuantizedValue result = quantize_dynamic(y, E4M3, {.block = {1, 128}});
    graph.output(result.codes);
    graph.output(result.scale);
    return sample;
  }

  static Value constant(Sample& sample, DType dtype, const Shape& shape) {
    sample.options.constants.push_back(static_cast<int>(sample.graph.parameter_types().size()));
    return sample.graph.parameter({dtype, shape});
  }

  QuantizedWeights quantized_weights(Sample& sample) const {
    const Shape whole{n, kWidth}, groups{n, kWidth / 128};
    if (weights == Weights::Fp8Rows) return {constant(sample, E4M3, whole), constant(sample, F32, {n, 1})};
    if (weights == Weights::Fp8Blocks) {
      return {.codes = constant(sample, E4M3, whole),
              .scale = constant(sample, F32, {n / 128, kWidth / 128}),
              .group_rows = 128};
    }
    QuantizedWeights int4{constant(sample, weights == Weights::Int4 ? S4 : U4, whole), constant(sample, BF16, groups)};
    if (weights != Weights::Int4) int4.zero = constant(sample, U4, groups);
    if (weights == Weights::Int4Ordered) int4.order = constant(sample, S32, {kWidth});
    return int4;
  }

  QuantizedValue quantized_input(Graph& graph, const Value& x) const {
    if (input != Input::Static) return quantize_dynamic(x, E4M3, {.block = {1, input == Input::Rows ? 0 : 128}});
    const Value scale = graph.parameter({F32, {}});
    return {quantize(x, scale, E4M3), scale};
  }
};

std::vector<Sample> every_layer(int64_t m) {
  using enum Weights;
  std::vector<Sample> samples;
  for (const Tail tail : {Tail::None, Tail::Gate, Tail::Residual, Tail::Requantized}) {
    samples.push_back(Layer{.tail = tail}.at(m));
    for (const Weights weights : {Int4, Int4Zeros, Int4Ordered, Fp8Rows, Fp8Blocks}) {
      for (const Input input : {Input::Plain, Input::Rows, Input::Blocks, Input::Static})
        samples.push_back(Layer{weights, input, tail}.at(m));
    }
  }
  return samples;
}

using Function = std::function<std::vector<Value>(Graph&, const Value&)>;

Sample sample_of(std::string name, const Shape& shape, const Function& function, const Layout& layout = {}) {
  Sample sample{std::move(name)};
  for (const Value& result : function(sample.graph, sample.graph.parameter({BF16, shape}, layout)))
    sample.graph.output(result);
  return sample;
}

Function quantizer(const Shape& block, bool normalizes = false) {
  return [=](Graph& graph, const Value& x) {
    const Value input = normalizes ? rms_norm(x, graph.parameter({BF16, {x.shape()[1]}})) : x;
    const QuantizedValue result = quantize_dynamic(input, E4M3, {.block = block});
    return std::vector{result.codes, result.scale};
  };
}

std::vector<Sample> every_map(int64_t m) {
  const Function pointwise = [](Graph&, const Value& x) { return std::vector{silu(x)}; };
  return {sample_of("pointwise", {m, 5000}, pointwise),
          sample_of("narrow", {m, 33}, pointwise),
          sample_of("norm", {m, kWidth}, [](Graph&, const Value& x) { return std::vector{rms_norm(x)}; }),
          sample_of("rows", {m, kWidth}, quantizer({1, 0})),
          sample_of("blocks", {m, kWidth}, quantizer({1, 128})),
          sample_of("partial blocks", {m, 500}, quantizer({1, 128})),
          sample_of("padded rows", {m, kWidth}, quantizer({1, 128}), {.strides = {2 * kWidth, 1}}),
          sample_of("norm, then blocks", {m, kWidth}, quantizer({1, 128}, /*normalizes=*/true))};
}

std::vector<Options> targets() {
  std::vector<Options> all{{.target = "cpu"}};
#ifndef FUSEMM_CPU_ONLY
  all.push_back({.target = "sm_90", .backend = "native"});
  all.push_back({.target = "sm_80", .backend = "native"});
#endif
  return all;
}

Lowering lowering_of(const Sample& sample, Options options) {
  options.constants = sample.options.constants;
  options.use_tuning_records = false;
  return lower(ir_of(sample.graph), options, platform_to_plan_for(options));
}

TEST(Tokens, LayersQuantizersAndNormsTakeFewer) {
  for (const Options& target : targets()) {
    // At 256 the weights have as many rows as there are tokens.
    for (const int64_t m : {20, 256, 4096}) {
      for (const Sample& sample : ir::concatenated(every_layer(m), every_map(m))) {
        const Tokens tokens = tokens_of(lowering_of(sample, target));
        EXPECT_EQ(tokens.count, m) << sample.name << " on " << target.target;
        EXPECT_THAT(tokens.parameters, testing::Contains(0)) << sample.name << " on " << target.target;
      }
    }
  }
}

TEST(Tokens, RowsThatDependOnOthersRunWhole) {
  const auto of = [](std::string name, const std::function<Value(Graph&, const Value&)>& function) {
    return sample_of(std::move(name), {256, 256},
                     [&](Graph& graph, const Value& x) { return std::vector{function(graph, x)}; });
  };
  const auto weight = [](Graph& graph) { return graph.parameter({BF16, {256, 256}}); };
  const std::vector<Sample> samples{
      of("x times itself", [](Graph&, const Value& x) { return dense(x, x); }),
      of("transposed", [](Graph&, const Value& x) { return transpose(x); }),
      of("plus its transpose", [](Graph&, const Value& x) { return x + transpose(x); }),
      of("reversed", [](Graph&, const Value& x) { return reverse(x, {0}); }),
      of("shifted", [](Graph&, const Value& x) { return pad(slice(x, {1, 0}, {256, 256}), 0, {0, 0}, {1, 0}); }),
      of("minus a row", [](Graph&, const Value& x) { return x - slice(x, {200, 0}, {201, 256}); }),
      of("softmax down the rows", [](Graph&, const Value& x) { return softmax(x, 0); }),
      of("one scale", [](Graph&, const Value& x) { return quantize_dynamic(x, E4M3).codes; }),
      of("tiles", [](Graph&, const Value& x) { return quantize_dynamic(x, E4M3, {.block = {128, 128}}).codes; }),
      of("a transposed temporary",
         [&](Graph& graph, const Value& x) { return softmax(transpose(softmax(dense(x, weight(graph))))); }),
      sample_of("a scalar result", {256, 256}, quantizer({})),
      sample_of("one token", {1, 256}, quantizer({1, 0})),
      sample_of("columns first", {256, 256}, quantizer({1, 0}), {.strides = {1, 256}}),
      sample_of("overlapping rows", {256, 256}, quantizer({1, 0}), {.strides = {128, 1}}),
      {"an amax", fp8_layer(256, 64, 64)},
      {"a result with its columns first", dense_layer(256, 64, 64, {}, {.strides = {1, 256}})}};
  for (const Options& target : targets()) {
    for (const Sample& sample : samples)
      EXPECT_EQ(tokens_of(lowering_of(sample, target)).count, 0) << sample.name << " on " << target.target;
  }
}

TEST(Tokens, OnlyWhatEachTokenReadsAloneIsByToken) {
  Graph graph;
  const TensorType square{BF16, {64, 64}};
  const Value x = graph.parameter(square), table = graph.parameter(square), weight = graph.parameter({BF16, {128, 64}});
  const Value indices = graph.parameter({S32, {64}}), bias = graph.parameter({BF16, {128}});
  graph.output(dense(x + take(table, indices, 0), softmax(weight), {.bias = bias}));
  const Program program = compile(graph, {.device = Device::Cpu});
  std::vector<bool> by_token;
  for (const BufferSpec& spec : program.parameters()) by_token.push_back(spec.by_token);
  EXPECT_THAT(by_token, ElementsAre(true, false, false, true, false));
  EXPECT_TRUE(program.results()[0].by_token);
  EXPECT_EQ(program.tokens(), 64) << program.explanation().text();
}

#ifndef FUSEMM_CPU_ONLY
TEST(Tokens, LibrariesRunWhole) {
  EXPECT_EQ(tokens_of(lowering_of(Layer().at(256), {.target = "sm_90", .backend = "cublaslt"})).count, 0);
}
#endif

std::size_t bytes_for(const BufferSpec& spec, int64_t tokens) {
  if (!spec.by_token) return spec.bytes;
  return spec.bytes - ir::bytes_of(spec.type.dtype, (spec.type.shape[0] - tokens) * spec.layout.strides[0]);
}

/// A program with its inputs and packed weights.
class Runner {
 public:
  explicit Runner(const Sample& sample) : program_(compile(sample.graph, sample.options)) {
    for (const Tensor& input : random_inputs(sample.graph))
      inputs_.push_back(program_.parameters()[inputs_.size()].encode(input));
    std::deque<test::GuardedBuffer> buffers;
    weights_ = program_.pack(upload(program_.tokens(), buffers));
  }

  const Program& program() const { return program_; }

  /// Whole results, which start as poison. So does the workspace, and NaNs follow each input's last token.
  std::vector<Bytes> run(std::optional<int64_t> tokens) const {
    std::deque<test::GuardedBuffer> inputs, outputs;
    std::vector<void*> pointers;
    for (const BufferSpec& spec : program_.results()) {
      outputs.emplace_back(program_.device(), spec.bytes).fill(kPoison);
      pointers.push_back(outputs.back().data());
    }
    const Memory workspace = filled_memory(program_.device(), program_.workspace_bytes(), kPoison);
    const Memory state = filled_memory(program_.device(), program_.state_bytes(), {});
    program_.run(upload(std::clamp<int64_t>(tokens.value_or(program_.tokens()), 0, program_.tokens()), inputs),
                 pointers, {nullptr, weights_, workspace.data(), workspace.size(), state.data(), state.size(), tokens});
    synchronize(program_.device(), nullptr);
    std::vector<Bytes> results;
    for (const test::GuardedBuffer& output : outputs) results.push_back(output.read("a result"));
    return results;
  }

 private:
  std::vector<const void*> upload(int64_t tokens, std::deque<test::GuardedBuffer>& buffers) const {
    std::vector<const void*> pointers;
    for (const BufferSpec& spec : program_.parameters()) {
      const std::span bytes = std::span(inputs_[pointers.size()]).first(bytes_for(spec, tokens));
      buffers.emplace_back(program_.device(), bytes.size()).write(bytes);
      pointers.push_back(buffers.back().data());
    }
    return pointers;
  }

  Program program_;
  std::vector<Bytes> inputs_;
  PackedWeights weights_;
};

/// Each run must give the first rows of the whole run, bit for bit, and leave the others as they were.
void expect_first_rows(const Sample& sample) {
  SCOPED_TRACE(format("{}, {}", sample.name, sample.options.kernel));
  const Runner runner(sample);
  const int64_t most = runner.program().tokens();
  ASSERT_GT(most, 0);
  const std::vector<Bytes> whole = runner.run(std::nullopt);
  for (const int64_t tokens : std::set<int64_t>{1, 17, 64, 129, 700, most - 1, most}) {
    if (tokens > most) continue;
    const std::vector<Bytes> results = runner.run(tokens);
    for (std::size_t i = 0; i < results.size(); ++i) {
      Bytes expected = whole[i];
      const auto end = static_cast<int64_t>(bytes_for(runner.program().results()[i], tokens));
      std::fill(expected.begin() + end, expected.end(), kPoison);
      EXPECT_TRUE(std::memcmp(results[i].data(), expected.data(), expected.size()) == 0)
          << "byte " << std::ranges::mismatch(results[i], expected).in2 - expected.begin() << " of result " << i
          << " is wrong, and its " << tokens << " tokens end at " << end;
    }
  }
}

std::vector<Sample> typical_layers(int64_t m) {
  return {Layer{.tail = Tail::Residual}.at(m), Layer{Weights::Int4Ordered, Input::Plain, Tail::Gate}.at(m),
          Layer{Weights::Int4, Input::Rows}.at(m), Layer{Weights::Fp8Rows, Input::Static, Tail::Gate}.at(m),
          Layer{Weights::Fp8Blocks, Input::Blocks, Tail::Requantized}.at(m)};
}

TEST(Tokens, FewerGiveTheFirstRowsOnTheCpu) {
  for (Sample& sample : ir::concatenated(typical_layers(72), every_map(144))) {
    sample.options.device = Device::Cpu;
    expect_first_rows(sample);
  }
}

TEST(Tokens, FewerGiveWhatAProgramForThemDoes) {
  Sample top = Layer{Weights::Fp8Blocks, Input::Blocks, Tail::Residual}.at(72);
  Sample exact = Layer{Weights::Fp8Blocks, Input::Blocks, Tail::Residual}.at(17);
  top.options.device = exact.options.device = Device::Cpu;
  // A random tensor starts with the elements of a shorter one.
  const Bytes expected = Runner(exact).run(std::nullopt)[0];
  EXPECT_TRUE(std::ranges::equal(std::span<const std::byte>(Runner(top).run(17)[0]).first(expected.size()), expected));
}

TEST(Tokens, ACountOutOfRangeIsRefused) {
  const Runner layer({"", dense_layer(24, 64, 64), {.device = Device::Cpu}});
  EXPECT_THAT([&] { layer.run(25); }, FailsWith("sets tokens to 25, and the program takes 1 to 24"));
  EXPECT_THAT([&] { layer.run(0); }, FailsWith("sets tokens to 0, and the program takes 1 to 24"));
  const Runner whole({"", fp8_layer(24, 64, 64), {.device = Device::Cpu}});
  EXPECT_THAT([&] { whole.run(8); }, FailsWith("this program runs only whole"));
}

#ifndef FUSEMM_CPU_ONLY
/// The layer on `portable` and on one kernel of each other kind, with each cluster and split that is on offer for it.
std::vector<Sample> on_each_kernel(Sample sample, const std::string& target) {
  sample.options.backend = "native";
  std::set<std::string> kernels{"portable"};
  std::map<std::string, std::string> variants;  // By kind.
  for (const Job& job : lowering_of(sample, {.target = target, .backend = "native"}).jobs) {
    for (const Contender& contender : job.choice.contenders()) {
      const std::string& kernel = contender.candidate.kernel;
      const std::size_t cluster = std::min(kernel.find(" cluster="), kernel.find(" split="));
      if (cluster == std::string::npos) continue;
      const std::string variant = kernel.substr(0, cluster);
      const std::string kind = kernel.starts_with("tiled") ? variant.substr(variant.rfind(' ')) : "other";
      if (variants.try_emplace(kind, variant).first->second == variant)
        kernels.insert(kernel.substr(0, std::min(kernel.find(" swizzle="), kernel.find(" stages="))));
    }
  }
  std::vector<Sample> samples;
  for (const std::string& kernel : kernels) samples.emplace_back(sample).options.kernel = kernel;
  return samples;
}

std::vector<Sample> forced_layers(const std::string& target) {
  std::vector<Sample> layers = ir::concatenated(typical_layers(768), typical_layers(32));
  layers.push_back(Layer{.n = 4352}.at(2304));  // Its tiles take several rounds.
  std::vector<Sample> samples;
  for (const Sample& layer : layers) samples = ir::concatenated(std::move(samples), on_each_kernel(layer, target));
  // A row must keep its parts of K when the tiles after it are gone.
  for (const char* kernel : {"tiled 128x128x64 warpgroups=2 transpose=off cluster=2x1 swizzle=16 stream-k",
                             "tiled 136x128x64 warpgroups=2 transpose=on cluster=1x1 swizzle=16 stream-k"}) {
    Sample& sample = samples.emplace_back("a long K");
    const Value x = sample.graph.parameter({BF16, {768, 4096}});
    sample.graph.output(dense(x, Layer::constant(sample, BF16, {256, 4096})));
    sample.options.kernel = kernel;
  }
  return samples;
}

TEST(Tokens, EveryNativeKernelTakesFewer) {
  std::string kernels;
  for (const Sample& sample : forced_layers("sm_90")) {
    Options options = sample.options;
    options.target = "sm_90";
    EXPECT_GT(tokens_of(lowering_of(sample, options)).count, 0) << sample.name << ", " << options.kernel;
    kernels += options.kernel + "\n";
  }
  for (const char* part : {"portable", "transpose=on", "transpose=off", "cluster=2x1", "cluster=1x2", "split=2"})
    EXPECT_THAT(kernels, testing::HasSubstr(part));
}

void expect_first_rows_on_gpu(const std::vector<Sample>& samples) {
  parallel_for(std::ssize(samples), 1, [&](int64_t i, int64_t) { precompile(samples[i].graph, samples[i].options); });
  for (const Sample& sample : samples) expect_first_rows(sample);
}

TEST(GpuTokens, FewerGiveTheFirstRowsOfMaps) {
  SKIP_WITHOUT_GPU();
  expect_first_rows_on_gpu(every_map(1024));
}

TEST(GpuTokens, FewerGiveTheFirstRowsOnEveryMatmulKernel) {
  SKIP_WITHOUT_GPU();
  expect_first_rows_on_gpu(forced_layers(/*target=*/""));
}
#endif

}  // namespace
}  // namespace fusemm::compiler
