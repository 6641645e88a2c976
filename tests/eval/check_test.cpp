#include "eval/check.h"

#include <gtest/gtest.h>

#include "fusemm/fusemm.h"
#include "ir/public.h"
#include "tests/support/tensors.h"

namespace fusemm::test {
namespace {

using enum DType;

// The sums are in the hundreds, so rounding the operands moves a gate near 0 across much of tanh's range.
struct GatedLayer {
  Graph graph;
  std::vector<Tensor> inputs;

  explicit GatedLayer(DType dequantized_as) {
    const auto operand = [&](int64_t rows) {
      const Value codes = graph.parameter(inputs.emplace_back(Tensor::random({E4M3, {rows, 512}}, rows, 3)).type());
      const Value scale = graph.parameter(inputs.emplace_back(uniform({F32, {rows}}, rows, 0.5, 1.5)).type());
      return dequantize(codes, scale, {.result_type = dequantized_as});
    };
    const Value x = operand(32);
    const Value both = dense(x, operand(256), {.result_type = F32});
    graph.output(tanh(slice(both, {0, 0}, {32, 128})) * slice(both, {0, 128}, {32, 256}));
  }

  std::vector<Tensor> run() const { return compile(graph, {.device = Device::Cpu}).run(inputs); }
  eval::Verdict judge(std::vector<Tensor> results) const {
    return eval::Checker(ir_of(graph), inputs).judge(std::move(results))[0];
  }
};

TEST(Checker, ExcusesSkippedRoundingsThatTheGraphMagnifies) {
  const GatedLayer layer(BF16);
  const eval::Verdict verdict = layer.judge(layer.run());
  EXPECT_FALSE(verdict.comparison.within(verdict.tolerance));
  EXPECT_TRUE(verdict.holds());
}

TEST(Checker, StillFindsWrongResults) {
  for (const DType dtype : {BF16, F32}) {
    const GatedLayer layer(dtype);
    std::vector<Tensor> scaled = layer.run(), spotted = scaled;
    for (int64_t i = 0; i < scaled[0].type().elements(); ++i) scaled[0].set(i, scaled[0].at(i) * 1.03);
    spotted[0].set(7, spotted[0].at(7) + 400);
    EXPECT_FALSE(layer.judge(scaled).holds()) << name_of(dtype);
    EXPECT_FALSE(layer.judge(spotted).holds()) << name_of(dtype);
  }
}

}  // namespace
}  // namespace fusemm::test
