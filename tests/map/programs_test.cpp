// Graphs that become map steps, against the reference.
#include <gtest/gtest.h>

#include "fusemm/evaluate.h"
#include "fusemm/ops.h"
#include "fusemm/program.h"
#include "support/text.h"
#include "tests/support/gpu.h"
#include "tests/support/reference.h"
#include "tests/support/tensors.h"

namespace fusemm::map_test {
namespace {

using enum DType;
using Outputs = std::vector<Value>;

/// Collects graphs of one parameter, to check them all at once.
class Cases {
 public:
  void add(std::string_view name, const TensorType& type, const std::function<Outputs(Graph&, const Value&)>& body,
           const Layout& layout = {}) {
    Graph graph;
    for (const Value& output : body(graph, graph.parameter(type, layout))) graph.output(output);
    cases_.push_back({format("{} of {}", name, to_string(type)), graph, {.device = Device::Cuda}});
  }

  void check() const { test::expect_all_match_reference(cases_); }

 private:
  std::vector<test::Case> cases_;
};

Outputs quantize(const Value& x) {
  const Value scale = reduce_max(abs(x), {-1}, true) / 448;
  return {convert(clamp(x / scale, -448, 448), E4M3), scale};
}

TEST(GpuMapPrograms, MoveData) {
  SKIP_WITHOUT_GPU();
  Cases cases;
  for (const TensorType& type : {TensorType{E4M3, {272, 400}}, {S8, {130, 67}}, {S4, {3, 64, 34}}, {F64, {33, 50}}}) {
    cases.add("transpose", type, [](Graph&, const Value& x) { return Outputs{transpose(x)}; });
  }
  cases.add("permute", {BF16, {5, 24, 3, 40}},
            [](Graph&, const Value& x) { return Outputs{transpose(x, {0, 2, 1, 3}), transpose(x, {3, 0, 2, 1})}; });
  for (const DType dtype : {U4, F16}) {
    cases.add("rearrange", {dtype, {21, 35}}, [](Graph&, const Value& x) {
      return Outputs{reverse(slice(x, {1, 2}, {20, 35}, {2, 3}), {0, 1}), pad(x, 3, {2, -1}, {0, 4}, {1, 0}),
                     concatenate({x, reverse(x, {0}), x}, 1)};
    });
  }
  cases.add("windows", {BF16, {40, 72}}, [](Graph& graph, const Value& x) {
    const std::vector starts{graph.parameter({S4, {}}), graph.parameter({U4, {}})};
    const Value window = dynamic_slice(x, starts, {30, 48});
    return Outputs{window, dynamic_update_slice(x, -window, {starts[1], starts[0]})};
  });
  const auto add_positions = [](Graph& graph, const Value& x) { return Outputs{x + graph.iota(x.type(), 1)}; };
  cases.add("odd stride", {S8, {50, 128}}, add_positions, {.strides = {129, 1}, .alignment = 1});
  cases.add("column-major", {F32, {64, 100}}, add_positions, {.strides = {1, 64}});
  cases.check();
}

TEST(GpuMapPrograms, Reduce) {
  SKIP_WITHOUT_GPU();
  Cases cases;
  for (const Shape& shape : {Shape{1, 1}, {1, 5000}, {9, 0}, {130, 37}, {48, 520}}) {
    cases.add("sums and maxima", {F32, shape}, [](Graph&, const Value& x) {
      return Outputs{reduce_sum(x, {1}), reduce_min(x, {1}), reduce_sum(x, {0}), reduce_max(x, {0}),
                     reduce_max(x, {0, 1})};
    });
  }
  cases.add("middle axis", {BF16, {6, 50, 24}}, [](Graph&, const Value& x) { return Outputs{reduce_sum(x, {1})}; });
  cases.add("integers", {S8, {33, 301}}, [](Graph&, const Value& x) {
    return Outputs{reduce_sum(x, {1}), reduce_product(x | 1, {1}), reduce_max(x, {1}),
                   reduce_xor(x, {1}), reduce_and(x > -127, {1}),  reduce_or(x > 126, {1})};
  });
  cases.check();
}

TEST(GpuMapPrograms, NormalizeAndQuantize) {
  SKIP_WITHOUT_GPU();
  Cases cases;
  for (const Shape& shape : {Shape{1, 4096}, {13, 5120}, {3, 14336}, {70, 999}}) {
    cases.add("norm", {BF16, shape}, [](Graph& graph, const Value& narrow) {
      const Value x = convert(narrow, F32);
      const Value gain = convert(graph.parameter({BF16, {x.shape()[1]}}), F32);
      return quantize(x * rsqrt(reduce_sum(x * x, {1}, true) / static_cast<double>(x.shape()[1]) + 1e-6) * gain);
    });
  }
  cases.add("blocks", {BF16, {7, 896}},
            [](Graph&, const Value& x) { return quantize(reshape(convert(x, F32), {7, -1, 128})); });
  cases.add("norm then blocks", {BF16, {5, 4096}}, [](Graph&, const Value& narrow) {
    const Value x = convert(narrow, F32);
    return quantize(reshape(x * rsqrt(reduce_sum(x * x, {1}, true) / 4096 + 1e-6), {5, -1, 128}));
  });
  for (const Shape& block : {Shape{}, {1, 128}, {128, 128}}) {
    for (const Shape& shape : {Shape{256, 384}, {3, 200}}) {
      cases.add(format("blocks of [{}]", join(block)), {BF16, shape}, [&](Graph&, const Value& x) {
        const QuantizedValue quantized = quantize_dynamic(x, E4M3, {.block = block});
        return Outputs{quantized.codes, quantized.scale};
      });
    }
  }
  cases.add("int8", {F16, {10, 2050}}, [](Graph&, const Value& narrow) {
    const Value x = convert(narrow, F32);
    return Outputs{convert(round_even(x / (reduce_max(abs(x), {1}, true) / 127)), S8)};
  });
  cases.add("softmax", {F32, {2, 40001}}, [](Graph&, const Value& x) { return Outputs{softmax(x)}; });
  cases.check();
}

TEST(GpuMapPrograms, SoftmaxOfHugeScaledLogitsIsFinite) {
  SKIP_WITHOUT_GPU();
  Graph graph;
  graph.output(softmax(graph.parameter({F32, {16, 64}}) * 0.3));
  const std::vector inputs{Tensor::random({F32, {16, 64}}, 1, 1e30)};
  EXPECT_EQ(test::values_of(compile(graph, {.device = Device::Cuda}).run(inputs)[0]),
            test::values_of(evaluate(graph, inputs)[0]));
}

}  // namespace
}  // namespace fusemm::map_test
