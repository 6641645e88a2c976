#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "fusemm/evaluate.h"
#include "fusemm/ops.h"
#include "tests/support/tensors.h"

namespace fusemm {
namespace {

using enum DType;
using test::error_of;
using testing::DoubleNear;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pointwise;
using Numbers = std::vector<double>;

class Builder : public testing::Test {
 protected:
  Value make(const TensorType& type, const Numbers& numbers) { return graph_.constant(test::tensor_of(type, numbers)); }
  Value zeros(const TensorType& type) { return graph_.constant(Tensor(type)); }

  Tensor tensor(const Value& value) {
    graph_.output(value);
    return evaluate(graph_, {}).back();
  }
  Numbers numbers(const Value& value) { return test::values_of(tensor(value)); }

  Graph graph_;
};

TEST_F(Builder, BroadcastsAsNumpyDoes) {
  const Value column = make({F32, {2, 1}}, {10, 20});
  const Value row = make({F32, {3}}, {1, 2, 3});
  EXPECT_THAT(numbers(column + row * 2), ElementsAre(12, 14, 16, 22, 24, 26));
  EXPECT_THAT(numbers(select(row > 1, 6 / row, column)), ElementsAre(10, 3, 2, 20, 3, 2));
  EXPECT_THAT(numbers(clamp(row, 1.5, 2)), ElementsAre(1.5, 2, 2));
  EXPECT_THAT(numbers(broadcast_in_dim(column + row, {3, 1, 2}, {2, 0})), ElementsAre(11, 21, 12, 22, 13, 23));
  EXPECT_EQ((column + zeros({F32, {0}})).shape(), (Shape{2, 0}));
}

TEST_F(Builder, MovesAndReduces) {
  const Value x = reshape(graph_.iota({S32, {6}}, -1), {2, -1});
  EXPECT_THAT(numbers(transpose(x)), ElementsAre(0, 3, 1, 4, 2, 5));
  EXPECT_THAT(numbers(slice(reverse(x, {-1}), {0, 0}, {2, 3}, {1, 2})), ElementsAre(2, 0, 5, 3));
  EXPECT_THAT(numbers(pad(x, 9, {-1, 1}, {0, 0})), ElementsAre(9, 3, 4, 5));
  EXPECT_THAT(numbers(dynamic_slice(x, {graph_.scalar(S32, 1), graph_.scalar(S32, 7)}, {1, 2})), ElementsAre(4, 5));
  EXPECT_THAT(numbers(x - reduce_max(x, {-1}, true)), ElementsAre(-2, -1, 0, -2, -1, 0));
  EXPECT_THAT(numbers(reduce_min(concatenate({x, x + 9}, -1), {0})), ElementsAre(0, 1, 2, 9, 10, 11));
  EXPECT_THAT(numbers(reduce_product(x + 1, {0, 1})), ElementsAre(720));
  EXPECT_THAT(numbers(reduce_and(x > 0, {1})), ElementsAre(0, 1));
}

TEST_F(Builder, BitcastsBetweenWidthsKeepEveryBit) {
  EXPECT_THAT(numbers(bitcast(make({U8, {2}}, {0x21, 0xe5}), S4)), ElementsAre(1, 2, 5, -2));
  const Tensor bytes = test::uniform({U8, {64, 8}}, 1, 0, 123);  // No byte makes a NaN.
  for (const DType wide : {F16, BF16, S32, F32, S64, F64}) {
    const Value parts = reshape(graph_.constant(bytes), {-1, bits_of(wide) / 8});
    const Value words = bitcast(parts, wide);
    EXPECT_TRUE(std::ranges::equal(tensor(words).bytes(), bytes.bytes())) << name_of(wide);
    EXPECT_EQ(numbers(bitcast(words, U8)), test::values_of(bytes)) << name_of(wide);
    EXPECT_EQ(tensor(bitcast(bitcast(-words, S4), wide)), tensor(-words)) << name_of(wide);
  }
  const Value words = make({S32, {2}}, {-2, -3});
  EXPECT_THAT(numbers(bitcast(bitcast(words, S64), S32)), ElementsAre(-2, -3));
}

TEST_F(Builder, ErrorsNameTheOperands) {
  const Value x = zeros({S32, {2, 3}});
  EXPECT_EQ(error_of([&] { x + zeros({S32, {2}}); }), "add(s32[2,3], s32[2]): the shapes do not broadcast together");
  EXPECT_EQ(error_of([&] { x * 0.5; }), "0.5 is not a value of type s32");
  EXPECT_THAT(error_of([&] { reshape(x, {4, -1}); }), HasSubstr("6 elements do not make [4,-1]"));
  EXPECT_THAT(error_of([&] { broadcast_to(x, {3}); }), HasSubstr("broadcast(s32[2,3])"));
  EXPECT_THAT(error_of([&] { reduce_sum(x, {-3}); }), HasSubstr("dimension -3 is out of range"));
  Graph other;
  EXPECT_THAT(error_of([&] { x + other.scalar(S32, 1); }), HasSubstr("different graphs"));
  EXPECT_THAT(error_of([&] { other.output(x); }), HasSubstr("another graph"));
}

TEST_F(Builder, ACopyDoesNotFollowItsOriginal) {
  const Value x = graph_.parameter({F32, {4}});
  graph_.output(x);
  const Graph copy = graph_;
  const std::string before = to_string(copy);
  graph_.output(exp(x.named("renamed")));
  EXPECT_EQ(to_string(copy), before);
  EXPECT_EQ(graph_.result_types().size(), 2);
}

using Ops = Builder;

TEST_F(Ops, ActivationsAndNorms) {
  const Value x = make({F32, {3}}, {-1, 0, 2});
  const auto near = [](const Numbers& wanted) { return Pointwise(DoubleNear(1e-6), wanted); };
  EXPECT_THAT(numbers(relu(x)), near({0, 0, 2}));
  EXPECT_THAT(numbers(gelu(x)), near({-0.1586553, 0, 1.9544997}));
  EXPECT_THAT(numbers(gelu_tanh(x)), near({-0.1588080, 0, 1.9545977}));
  EXPECT_THAT(numbers(silu(x)), near({-0.2689414, 0, 1.7615942}));
  EXPECT_THAT(numbers(softmax(x + 1000)), near({0.0420101, 0.1141952, 0.8437947}));
  EXPECT_THAT(numbers(rms_norm(x, x, 0)), near({std::sqrt(0.6), 0, 4 * std::sqrt(0.6)}));
  EXPECT_THAT(numbers(amax(-x)), ElementsAre(2));
  EXPECT_THAT(numbers(amax(zeros({F32, {2, 0}}), {1})), ElementsAre(0, 0));
}

TEST_F(Ops, DenseAppliesBiasAndActivationBeforeRounding) {
  const Value x = make({S8, {1, 1, 2}}, {100, 100});
  const Value w = make({S8, {2, 2}}, {100, 1, -1, -1});
  EXPECT_EQ(tensor(dense(x, w)), test::tensor_of({S32, {1, 1, 2}}, {10100, -200}));
  const DenseOptions options{
      .bias = make({F32, {2}}, {-10099, 1}), .activation = Activation::Relu, .result_type = BF16};
  EXPECT_EQ(tensor(dense(x, w, options)), test::tensor_of({BF16, {1, 1, 2}}, {1, 0}));
  EXPECT_EQ(dense(convert(x, E4M3), convert(w, E5M2)).dtype(), BF16);
  EXPECT_THAT(error_of([&] { dense(x, zeros({S8, {2, 3}})); }), HasSubstr("dense(s8[1,1,2], s8[2,3])"));
  EXPECT_THAT(error_of([&] { dense(x, w, {.bias = x}); }), HasSubstr("must have shape [2]"));
}

TEST_F(Ops, MatmulsTakeEveryTranspositionAndABatchOfOne) {
  const Value a = make({F16, {1, 2}}, {1, 2});
  const Value b = make({F16, {2, 3}}, {1, 2, 3, 4, 5, 6});
  const auto once = [](const Value& x) { return reshape(x, {1, x.shape()[0], x.shape()[1]}); };
  const auto twice = [&](const Value& x) { return concatenate({once(x), once(-x)}, 0); };
  const Tensor both = test::tensor_of({F32, {2, 1, 3}}, {9, 12, 15, -9, -12, -15});
  for (const int flips : {0, 1, 2, 3}) {
    const MatmulOptions options{.transpose_a = flips % 2 == 1, .transpose_b = flips >= 2, .result_type = F32};
    const Value left = options.transpose_a ? transpose(a) : a;
    const Value right = options.transpose_b ? transpose(b) : b;
    EXPECT_THAT(numbers(matmul(left, right, options)), ElementsAre(9, 12, 15));
    EXPECT_EQ(tensor(batch_matmul(once(left), twice(right), options)), both);
    EXPECT_EQ(tensor(batch_matmul(twice(left), once(right), options)), both);
  }
  EXPECT_THAT(error_of([&] { matmul(b, b); }), HasSubstr("K is 3 in a, taken as [M,K], but 2 in b"));
  EXPECT_THAT(error_of([&] { batch_matmul(twice(a), zeros({F16, {3, 2, 3}})); }), HasSubstr("batches must be equal"));
}

TEST_F(Ops, TheShapeOfAScaleTellsItsBlocks) {
  const Value ones = convert(full_like(zeros({S32, {2, 4}}), 1), S4);
  const auto scaled = [&](const Shape& shape, const Shape& block = {}) {
    const Value scale = reshape(graph_.iota({BF16, {TensorType{BF16, shape}.elements()}}, 0) + 1, shape);
    return numbers(dequantize(ones, scale, {.block = block}));
  };
  EXPECT_THAT(scaled({}), testing::Each(1));
  EXPECT_THAT(scaled({2}), ElementsAre(1, 1, 1, 1, 2, 2, 2, 2));
  EXPECT_THAT(scaled({1, 4}), ElementsAre(1, 2, 3, 4, 1, 2, 3, 4));
  EXPECT_THAT(scaled({2, 2}), ElementsAre(1, 1, 2, 2, 3, 3, 4, 4));
  EXPECT_THAT(scaled({2, 2}, {3}), ElementsAre(1, 1, 1, 2, 3, 3, 3, 4));
  EXPECT_THAT(scaled({1, 2}, {128, 3}), ElementsAre(1, 1, 1, 2, 1, 1, 1, 2));
  EXPECT_THAT(error_of([&] { scaled({2, 3}); }), HasSubstr("fits no grouping; expected a shape such as [2,4]"));
  EXPECT_THAT(error_of([&] { scaled({2, 1}, {1, 3}); }), HasSubstr("blocks of [1,3] need shape [2,2]"));
  EXPECT_EQ(dequantize(zeros({S4, {0, 4}}), zeros({F32, {0, 2}})).shape(), (Shape{0, 4}));
}

TEST_F(Ops, QuantizeRoundsAndSaturates) {
  const Value x = make({BF16, {4}}, {1, 3, -4096, 4096});
  const Value scale = graph_.scalar(F32, 2);
  EXPECT_THAT(numbers(quantize(x, scale, S4)), ElementsAre(0, 2, -8, 7));
  EXPECT_THAT(numbers(quantize(x, scale, E4M3)), ElementsAre(0.5, 1.5, -448, 448));
  const Value codes = quantize(x, scale, U4);
  EXPECT_THAT(numbers(dequantize(codes, scale, 8)), ElementsAre(-16, -12, -16, 14));
  EXPECT_THAT(numbers(dequantize(codes, scale, make({U4, {2}}, {1, 15}))), ElementsAre(-2, 2, -30, 0));
}

}  // namespace
}  // namespace fusemm
