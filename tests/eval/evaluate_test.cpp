#include "fusemm/evaluate.h"

#include <gmock/gmock.h>

#include <cmath>

#include "fusemm/ops.h"
#include "tests/support/tensors.h"

namespace fusemm {
namespace {

using enum DType;
using test::error_of;
using test::tensor_of;
using testing::HasSubstr;
using Values = std::vector<double>;

class Reference : public testing::Test {
 protected:
  Value given(const TensorType& type, const Values& values) { return graph_.constant(tensor_of(type, values)); }
  Value six() { return given({F32, {2, 3}}, {0, 1, 2, 3, 4, 5}); }
  Value index(double number) { return graph_.scalar(S32, number); }

  Values result_of(const Value& value) {
    graph_.output(value);
    return test::values_of(evaluate(graph_, {}).back());
  }

  Graph graph_;
};

TEST_F(Reference, RoundsAfterEachOperation) {
  EXPECT_EQ(result_of(given({BF16, {}}, {256}) + 1 + 1), (Values{256}));
  EXPECT_EQ(result_of(given({S4, {2}}, {7, -8}) + 1), (Values{-8, -7}));
  EXPECT_EQ(result_of(select(six() > 2, six(), -six())), (Values{0, -1, -2, 3, 4, 5}));
  EXPECT_EQ(result_of(graph_.iota({S8, {2, 3}}, 0)), (Values{0, 0, 0, 1, 1, 1}));
}

TEST_F(Reference, MovesData) {
  EXPECT_EQ(result_of(transpose(six())), (Values{0, 3, 1, 4, 2, 5}));
  EXPECT_EQ(result_of(reverse(six(), {1})), (Values{2, 1, 0, 5, 4, 3}));
  EXPECT_EQ(result_of(slice(six(), {1, 0}, {2, 3}, {1, 2})), (Values{3, 5}));
  EXPECT_EQ(result_of(broadcast_in_dim(given({U4, {2}}, {8, 9}), {2, 2}, {0})), (Values{8, 8, 9, 9}));
  EXPECT_EQ(result_of(concatenate({six(), given({F32, {2, 0}}, {}), given({F32, {2, 1}}, {8, 9})}, 1)),
            (Values{0, 1, 2, 8, 3, 4, 5, 9}));
}

TEST_F(Reference, PadsAndCuts) {
  const Value x = given({F32, {3}}, {1, 2, 3});
  EXPECT_EQ(result_of(pad(x, 9, {1}, {2}, {1})), (Values{9, 1, 9, 2, 9, 3, 9, 9}));
  EXPECT_EQ(result_of(pad(x, 9, {-1}, {-2}, {2})), (Values{9, 9, 2, 9}));
  EXPECT_EQ(result_of(pad(x, 9, {-4}, {3})), (Values{9, 9}));
  EXPECT_EQ(result_of(pad(given({F32, {0}}, {}), 9, {1}, {1}, {3})), (Values{9, 9}));
}

TEST_F(Reference, ClampsDynamicStarts) {
  EXPECT_EQ(result_of(dynamic_slice(six(), {index(7), index(-2)}, {1, 2})), (Values{3, 4}));
  EXPECT_EQ(result_of(dynamic_update_slice(six(), given({F32, {1, 2}}, {8, 9}), {index(0), index(2)})),
            (Values{0, 8, 9, 3, 4, 5}));
}

TEST_F(Reference, Reduces) {
  EXPECT_EQ(result_of(reduce_sum(six(), {0})), (Values{3, 5, 7}));
  EXPECT_EQ(result_of(reduce_min(six(), {1})), (Values{0, 3}));
  EXPECT_EQ(result_of(reduce_product(given({S8, {2}}, {16, 9}), {0})), (Values{-112}));
  EXPECT_EQ(result_of(reduce_and(six() > 0, {1})), (Values{0, 1}));
  EXPECT_TRUE(std::isnan(result_of(reduce_max(given({F32, {3}}, {1, NAN, 2}), {0}))[0]));
}

TEST_F(Reference, SumsInDouble) {
  const Value x = given({F32, {1, 3}}, {0x1p30, 1, -0x1p30});
  const Value ones = given({BF16, {1, 1024}}, Values(1024, 1));
  EXPECT_EQ(result_of(reduce_sum(ones, {1})), (Values{1024}));
  EXPECT_EQ(result_of(dense(ones, ones)), (Values{1024}));
  EXPECT_EQ(result_of(dense(x, full_like(x, 1))), (Values{1}));
}

TEST_F(Reference, TakesEmptyTensors) {
  const Value flat = given({F32, {2, 0}}, {});
  EXPECT_EQ(result_of(dense(flat, flat) + 1), (Values{1, 1, 1, 1}));
  EXPECT_EQ(result_of(reduce_max(flat, {1})), (Values{-HUGE_VAL, -HUGE_VAL}));
  EXPECT_EQ(result_of(exp(matmul(transpose(flat), six()))), Values{});
}

TEST_F(Reference, MultipliesWithDimensionsAnywhere) {
  const int64_t batch = 2, m = 129, n = 6, k = 3 * 50;
  const Tensor a = Tensor::random({S8, {3, m, batch, 50}}, 1);
  const Tensor b = Tensor::random({S4, {50, batch, 3, n}}, 2);
  Values want(batch * m * n);
  for (int64_t out = 0; out < batch * m * n; ++out) {
    const int64_t layer = out / n / m, row = out / n % m, column = out % n;
    for (int64_t i = 0; i < k; ++i) {
      want[out] += a.at(((i / 50 * m + row) * batch + layer) * 50 + i % 50) *
                   b.at(((i % 50 * batch + layer) * 3 + i / 50) * n + column);
    }
  }
  for (const DType dtype : {S32, F32}) {
    EXPECT_EQ(result_of(dot_general(graph_.constant(a), graph_.constant(b), {{2}, {1}, {0, 3}, {2, 0}, dtype})), want);
  }
}

TEST_F(Reference, RunsALongChain) {
  Value x = index(0);
  for (int i = 0; i < 20'000; ++i) x = x + 1;
  EXPECT_EQ(result_of(x), (Values{20'000}));
}

TEST_F(Reference, NamesAnInputThatDoesNotFit) {
  graph_.output(graph_.parameter({F32, {2}}));
  EXPECT_THAT(error_of([&] { evaluate(graph_, {}); }), HasSubstr("1 parameters, but 0 inputs"));
  EXPECT_THAT(error_of([&] { evaluate(graph_, std::vector{Tensor({F16, {2}})}); }),
              HasSubstr("input 0 is f16[2], but its parameter is f32[2]"));
}

Comparison compared(const Values& got, const Values& want) {
  const TensorType type{F64, {std::ssize(want)}};
  return compare(tensor_of(type, got), tensor_of(type, want));
}

TEST(Compare, MeasuresTheNormAndTheWorstElement) {
  const Comparison comparison = compared({3, 4.5, NAN, HUGE_VAL}, {3, 4, NAN, HUGE_VAL});
  EXPECT_DOUBLE_EQ(comparison.relative_error, 0.1);
  EXPECT_TRUE(comparison.within(0.11));
  EXPECT_FALSE(comparison.within(0.09));
  EXPECT_EQ(to_string(comparison), "relative error 1.0e-01; at worst, element 1 is 4.5, expected 4");
}

TEST(Compare, FindsOneWrongElementAmongMany) {
  Values got(100'000, 1);
  got[77'777] = 2;
  const Comparison comparison = compared(got, Values(100'000, 1));
  EXPECT_LT(comparison.relative_error, 0.01);
  EXPECT_FALSE(comparison.within(0.01));
  EXPECT_EQ(comparison.worst_index, 77'777);
}

TEST(Compare, NeverExcusesANonFiniteOrAWrongZero) {
  const Comparison comparison = compared({1, NAN, -HUGE_VAL}, {1, 2, HUGE_VAL});
  EXPECT_FALSE(comparison.within(1e9));
  EXPECT_EQ(to_string(comparison), "NaN or infinity differs in 2 elements; element 1 is nan, expected 2");
  EXPECT_FALSE(compared({1e-9}, {0}).within(1e9));
  EXPECT_TRUE(compared({0}, {0}).within(0));
  EXPECT_TRUE(compared({}, {}).within(0));
  EXPECT_THAT(error_of([] { compare(Tensor({F32, {1}}), Tensor({F32, {2}})); }),
              HasSubstr("got f32[1], but want f32[2]"));
}

}  // namespace
}  // namespace fusemm
