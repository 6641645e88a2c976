// Tensors past 2^31 elements. Each repeats a small one along its outermost dimension, so the results repeat too, and
// the reference runs only on the small case. A period has a factor 3, so an offset that wraps lands on other values.

#include <gmock/gmock.h>

#include <algorithm>

#include "fusemm/experts.h"
#include "host/memory.h"
#include "ir/dtype.h"
#include "tests/attention/problems.h"
#include "tests/stress/rig.h"
#include "tests/stress/specimens.h"
#include "tests/support/expected.h"
#include "tests/support/gpu.h"
#include "tests/support/tensors.h"

namespace fusemm::stress_test {
namespace {

using enum DType;
using gemm_test::Layer;

constexpr int64_t kPeriod = 384;
constexpr int64_t kBoundary = int64_t{1} << 31;

struct Periodic {
  std::string name;  ///< It starts with the name of the kernel.
  std::function<test::Case(int64_t periods)> make;
  std::function<void(std::vector<Tensor>&)> plant;  ///< Changes the random inputs of one period.

  /// So many that the boundary lies well inside the largest parameter that repeats.
  int64_t periods() const {
    const std::vector<TensorType> one = make(1).graph.parameter_types(), two = make(2).graph.parameter_types();
    int64_t step = 0;
    for (std::size_t i = 0; i < one.size(); ++i) step = std::max(step, two[i].elements() - one[i].elements());
    return kBoundary / step * 33 / 32 + 2;
  }

  friend std::ostream& operator<<(std::ostream& out, const Periodic& each) { return out << each.name; }
};

Periodic many_tokens(const std::string& kernel, const std::string& name, const Layer& layer) {
  return {kernel + "_tokens_" + name,
          [=](int64_t periods) { return case_of(layer.sized(periods * kPeriod, 256, 256), kernel); }};
}

Periodic many_weights(const std::string& kernel, const std::string& name, const Layer& layer) {
  const int64_t m = kernel == "streamed" ? 5 : 256;
  return {kernel + "_weights_" + name,
          [=](int64_t periods) { return case_of(layer.sized(m, periods * kPeriod, 256), kernel); }};
}

test::Case experts(const std::string& kernel, int64_t groups, int64_t m, int64_t n, int64_t k) {
  test::Case made{.options = {.constants = {2}, .backend = "native", .kernel = kernel}};
  const Value counts = made.graph.parameter({S32, {groups}});
  const Value x = made.graph.parameter({BF16, {m, k}});
  made.graph.output(grouped_dense(x, made.graph.parameter({BF16, {groups, n, k}}), counts));
  return made;
}

auto with_values(int parameter, const std::vector<double>& values) {
  return [=](std::vector<Tensor>& inputs) { inputs[parameter] = {inputs[parameter].type(), values}; };
}

test::Case requests(int64_t periods) {
  return {.graph = attention_test::graph_of({.lengths = std::vector<double>(3 * periods, 1024)})};
}

std::vector<Periodic> periodic_cases() {
  std::vector<Periodic> all{
      {"map_rows", [](int64_t periods) { return normalization(3 * periods, 4096); }},
      {"attention_requests", requests, with_values(attention_test::Lengths, {1024, 5, 700})},
      many_tokens("tiled", "fp8", fp8_layer()),
      many_tokens("tiled", "blocks", block_layer()),
      many_tokens("tiled", "int4", int4_layer()),
      many_tokens("mma", "blocks", block_layer()),
      many_tokens("mma", "int4", int4_layer()),
      many_tokens("portable", "bf16", bf16_layer()),
      many_weights("portable", "int4", int4_layer()),
  };
  for (const std::string kernel : {"tiled", "streamed", "mma"}) {
    all.push_back(many_weights(kernel, "bf16", bf16_layer()));
    all.push_back(many_weights(kernel, "blocks", block_layer()));
    all.push_back(many_weights(kernel, "int4", int4_layer()));
  }
  for (const std::string kernel : {"tiled", "mma", "portable"}) {
    all.push_back({kernel + "_experts",
                   [=](int64_t periods) { return experts(kernel, 3 * periods, 9 * periods, 2048, 2048); },
                   with_values(0, {2, 0, 7})});
    all.push_back({kernel + "_expert_rows",
                   [=](int64_t periods) { return experts(kernel, 2, periods * kPeriod, 256, 256); },
                   with_values(0, {0, INT32_MAX})});
  }
  return all;
}

cuda::DeviceBuffer repeated(const Tensor& tensor, std::size_t bytes) {
  const Bytes period = host::to_memory(tensor);
  cuda::DeviceBuffer buffer(bytes);
  cuda::upload(buffer.data(), period);
  for (std::size_t filled = period.size(); filled < bytes; filled *= 2) {
    cuda::copy(buffer.data() + filled, buffer.data(), std::min(filled, bytes - filled));
  }
  return buffer;
}

/// A result repeats along the one dimension in which it is larger than `small`.
Tensor period_of(const std::byte* result, const TensorType& whole, const TensorType& small, int64_t period) {
  const Shape outer(small.shape.begin(), std::ranges::mismatch(small.shape, whole.shape).in1);
  const int64_t lines = TensorType{.shape = outer}.elements();
  const int64_t length = ir::bytes_of(small.dtype, small.elements() / lines);
  const int64_t pitch = ir::bytes_of(whole.dtype, whole.elements() / lines);
  Tensor tensor(small);
  for (int64_t line = 0; line < lines; ++line) {
    cuda::download(tensor.bytes().subspan(line * length, length), result + line * pitch + period * length);
  }
  return tensor;
}

class GpuLargeTensors : public testing::TestWithParam<Periodic> {};

TEST_P(GpuLargeTensors, MatchTheReferenceOnSamples) {
  SKIP_WITHOUT_HOPPER();
  const int64_t periods = GetParam().periods();
  const test::Case small = GetParam().make(1), large = GetParam().make(periods);
  std::vector<Tensor> tensors = test::random_inputs(small.graph);
  if (GetParam().plant) GetParam().plant(tensors);
  const std::vector<test::Expected> expected = test::expected_results(small.graph, tensors);

  const Program program = compile(large.graph, large.options);
  std::vector<cuda::DeviceBuffer> buffers;
  std::vector<const void*> inputs;
  std::vector<void*> outputs;
  for (const BufferSpec& spec : program.parameters()) {
    inputs.push_back(buffers.emplace_back(repeated(tensors[inputs.size()], spec.bytes)).data());
  }
  for (const BufferSpec& spec : program.results()) outputs.push_back(buffers.emplace_back(poisoned(spec.bytes)).data());
  const Workspace workspace(program);
  const RunContext context = workspace.context(nullptr, program.pack(inputs));
  program.run(inputs, outputs, context);
  cuda::synchronize(nullptr);

  const int64_t at_boundary = (periods - 2) * 32 / 33;
  for (const int64_t period : {int64_t{0}, at_boundary / 2 + 1, at_boundary, at_boundary + 1, periods - 1}) {
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const Tensor got = period_of(static_cast<const std::byte*>(outputs[i]), program.results()[i].type,
                                   expected[i].value.type(), period);
      EXPECT_TRUE(test::matches(got, expected[i])) << "out" << i << ", period " << period << " of " << periods;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, GpuLargeTensors, testing::ValuesIn(periodic_cases()), testing::PrintToStringParamName());

TEST(LargeTensors, AreOneStepOfTheKernelThatTheyName) {
  for (const Periodic& each : periodic_cases()) {
    const test::Case large = each.make(each.periods());
    const auto is_large = [](const TensorType& type) { return type.elements() > kBoundary; };
    EXPECT_TRUE(std::ranges::any_of(large.graph.parameter_types(), is_large)) << each;
    EXPECT_THAT(kernels_of(large), testing::ElementsAre(testing::StartsWith(each.name.substr(0, each.name.find('_')))))
        << each;
  }
}

}  // namespace
}  // namespace fusemm::stress_test
