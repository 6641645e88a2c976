#include "passes/analysis/ranges.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "fusemm/evaluate.h"
#include "ir/public.h"
#include "tests/support/tensors.h"

namespace fusemm::test {
namespace {

using enum DType;

// Every value is an output.
Graph integer_arithmetic(std::uint64_t seed) {
  using Binary = Value (*)(const ValueOrNumber&, const ValueOrNumber&);
  const std::vector<Binary> operations{
      operator+, operator-, operator&, operator|, operator^,
                                                  operator%, operator/, maximum,   minimum,   shift_right_logical};
  std::mt19937_64 random(seed);
  const auto pick = [&](const auto& items) { return items[random() % items.size()]; };
  const std::vector types{U4, S4, U8, S8, S32, S64};
  Graph graph;
  std::vector values{graph.parameter({U8, {256}}), graph.parameter({S4, {256}})};
  const auto operand = [&](DType dtype) {
    const Value number = graph.scalar(S32, pick(std::array{-8, -1, 0, 1, 4, 7, 15, 16, 100}));
    return convert(random() % 2 == 0 ? pick(values) : broadcast_to(number, {256}), dtype);
  };
  for (int step = 0; step < 12; ++step) {
    const DType dtype = pick(types);
    const Value x = operand(dtype), y = operand(dtype), z = operand(dtype);
    const std::vector others{select(x < y, z, x), select(not_equal(x, y), z, y), clamp(x, y, z)};
    values.push_back(random() % 4 == 0 ? pick(others) : pick(operations)(x, y));
    graph.output(values.back());
  }
  return graph;
}

TEST(Ranges, HoldEveryValue) {
  int tighter = 0;
  for (int seed = 0; seed < 1000; ++seed) {
    const Graph graph = integer_arithmetic(seed);
    const std::vector<passes::Range> ranges = passes::find_ranges(ir_of(graph));
    const std::vector<Tensor> results = evaluate(graph, random_inputs(graph, seed));
    for (std::size_t i = 0; i < results.size(); ++i) {
      const passes::Range range = ranges[ir_of(graph).results()[i].node];
      const auto [least, most] = std::ranges::minmax(values_of(results[i]));
      ASSERT_TRUE(range.contains({least, most})) << "result " << i << " of\n" << to_string(graph);
      tighter += range.contains(passes::range_of(results[i].type().dtype)) ? 0 : 1;
    }
  }
  EXPECT_GT(tighter, 4000);
}

}  // namespace
}  // namespace fusemm::test
