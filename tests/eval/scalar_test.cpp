#include "host/scalar.h"

#include <gmock/gmock.h>

#include <cmath>

#include "host/memory.h"
#include "ir/dtype.h"
#include "tests/support/tensors.h"

namespace fusemm::host {
namespace {

using namespace ir;
using enum DType;
using test::error_of;
using test::tensor_of;
using testing::HasSubstr;

double as(double number, DType dtype) { return to_double(convert(number, dtype)); }

double of(Op op, DType dtype, double a, double b) {
  return to_double(apply(op, dtype, dtype, std::vector{convert(a, dtype), convert(b, dtype)}));
}

double decoded(DType dtype, std::uint16_t code) {
  return to_double(read_element(reinterpret_cast<const std::byte*>(&code), dtype, 0));
}

std::vector<std::byte> bytes(std::initializer_list<int> numbers) {
  std::vector<std::byte> result;
  for (const int number : numbers) result.push_back(static_cast<std::byte>(number));
  return result;
}

TEST(Convert, RoundsOnceToNearestEvenBetweenAllNeighbours) {
  for (const DType dtype : {E4M3, E5M2, F16, BF16}) {
    for (int code = 0; std::isfinite(decoded(dtype, code + 1)); ++code) {
      const double low = decoded(dtype, code);
      const double high = decoded(dtype, code + 1);
      const double middle = (low + high) / 2;
      ASSERT_EQ(as(low, dtype), low);
      ASSERT_EQ(as(std::nextafter(middle, 0), dtype), low);
      ASSERT_EQ(as(-middle, dtype), code % 2 == 0 ? -low : -high);
      ASSERT_EQ(as(std::nextafter(middle, HUGE_VAL), dtype), high);
    }
  }
}

TEST(Convert, KnowsTheEndsOfEachFloat) {
  EXPECT_EQ(decoded(E4M3, 1), 0x1p-9);
  EXPECT_EQ(decoded(E5M2, 1), 0x1p-16);
  EXPECT_EQ(decoded(F16, 1), 0x1p-24);
  EXPECT_EQ(decoded(BF16, 1), 0x1p-133);
  EXPECT_EQ(as(464, E4M3), 448);
  EXPECT_TRUE(std::isnan(as(465, E4M3)));
  EXPECT_TRUE(std::isnan(as(-HUGE_VAL, E4M3)));
  EXPECT_EQ(as(61439, E5M2), 57344);
  EXPECT_EQ(as(-61440, E5M2), -HUGE_VAL);
  EXPECT_EQ(as(65520, F16), HUGE_VAL);
  EXPECT_TRUE(std::isnan(as(NAN, BF16)));
  EXPECT_TRUE(std::signbit(as(-1e-30, E4M3)));
}

TEST(Convert, GivesXlasCodesForE2m1) {
  const std::array magnitudes{0., 0.5, 1., 1.5, 2., 3., 4., 6.};
  for (int code = 0; code < 16; ++code) EXPECT_EQ(decoded(E2M1, code), (code < 8 ? 1 : -1) * magnitudes.at(code % 8));
  const std::vector<std::pair<double, double>> rounded{{0.25, 0},  {0.26, 0.5},   {0.75, 1}, {1.25, 1}, {1.75, 2},
                                                       {2.5, 2},   {3.5, 4},      {5, 4},    {5.1, 6},  {7, 6},
                                                       {-100, -6}, {HUGE_VAL, 6}, {NAN, 0}};
  for (const auto& [number, nearest] : rounded) EXPECT_EQ(as(number, E2M1), nearest) << number;
  EXPECT_EQ(apply(Op::Convert, S32, E2M1, std::array{Scalar(6.0)}), Scalar(int64_t{6}));
  EXPECT_TRUE(std::signbit(as(NAN, E2M1)) && std::signbit(as(-0.1, E2M1)));
}

TEST(Convert, GivesXlasCodesForE8m0) {
  for (int code = 0; code < 255; ++code) {
    const double power = std::ldexp(1, code - 127);
    EXPECT_EQ(decoded(E8M0, code), power);
    EXPECT_EQ(as(power, E8M0), power);
    if (code == 0 || code == 254) continue;
    EXPECT_EQ(as(std::nextafter(1.5 * power, 0), E8M0), power);
    EXPECT_EQ(as(1.5 * power, E8M0), 2 * power);
  }
  EXPECT_EQ(as(1e-45, E8M0), 0x1p-127);
  EXPECT_EQ(as(0x1.2p-127, E8M0), 0x1p-126);
  EXPECT_TRUE(std::isnan(decoded(E8M0, 255)));
  EXPECT_EQ(of(Op::Multiply, E8M0, 0x1p-70, 0x1p-70), 0x1p-127);
  EXPECT_TRUE(std::isnan(of(Op::Multiply, E8M0, 0x1p-80, 0x1p-80)));
  for (const double number : {0., -1., 0x1.8p127, HUGE_VAL}) EXPECT_TRUE(std::isnan(as(number, E8M0))) << number;
}

TEST(Convert, RoundsALargeIntegerOnce) {
  const int64_t just_past_a_tie = (int64_t{1} << 60) + (int64_t{1} << 36) + 1;
  EXPECT_EQ(to_double(convert(just_past_a_tie, F32)), 0x1p60 + 0x1p37);
  EXPECT_EQ(to_double(convert(-just_past_a_tie, F32)), -0x1p60 - 0x1p37);
}

TEST(Convert, TruncatesAndSaturatesFloatsButWrapsIntegers) {
  EXPECT_EQ(as(-2.9, S8), -2);
  EXPECT_EQ(as(300, S8), 127);
  EXPECT_EQ(as(-9, S4), -8);
  EXPECT_EQ(as(-1, U8), 0);
  EXPECT_EQ(as(NAN, S32), 0);
  EXPECT_EQ(as(0.25, Pred), 1);
  EXPECT_EQ(convert(HUGE_VAL, S64), Scalar(INT64_MAX));
  EXPECT_EQ(to_double(convert(int64_t{200}, S8)), -56);
  EXPECT_EQ(to_double(convert(int64_t{-1}, U4)), 15);
}

TEST(Apply, DefinesEveryIntegerResult) {
  EXPECT_EQ(of(Op::Add, S8, 127, 1), -128);
  EXPECT_EQ(of(Op::Divide, S32, -7, 2), -3);
  EXPECT_EQ(of(Op::Divide, S32, 7, 0), -1);
  EXPECT_EQ(of(Op::Divide, U8, 7, 0), 255);
  EXPECT_EQ(of(Op::Divide, S64, -0x1p63, -1), -0x1p63);
  EXPECT_EQ(of(Op::Remainder, S32, -7, 0), -7);
  EXPECT_EQ(of(Op::Remainder, S64, -0x1p63, -1), 0);
  EXPECT_EQ(of(Op::Power, S8, 3, 5), -13);
  EXPECT_EQ(of(Op::Power, S32, 2, -1), 0);
  EXPECT_EQ(of(Op::ShiftLeft, S8, 1, 8), 0);
  EXPECT_EQ(of(Op::ShiftLeft, S32, 1, -1), 0);
  EXPECT_EQ(of(Op::ShiftRightLogical, S8, -1, 4), 15);
  EXPECT_EQ(of(Op::ShiftRightArithmetic, S8, -5, 100), -1);
  EXPECT_EQ(of(Op::ShiftRightArithmetic, U8, 0x80, 4), 0xf8);
  EXPECT_EQ(of(Op::Add, Pred, 1, 1), 1);
}

TEST(Apply, PropagatesNanThroughMaximumAndMinimum) {
  for (const Op op : {Op::Maximum, Op::Minimum}) {
    EXPECT_TRUE(std::isnan(of(op, F32, NAN, 1)));
    EXPECT_TRUE(std::isnan(of(op, F32, 1, NAN)));
    EXPECT_EQ(std::signbit(of(op, F32, -0.0, 0.0)), op == Op::Minimum);
  }
}

TEST(Apply, BitcastsEveryCodeThereAndBack) {
  for (const DType dtype : {E4M3, E5M2}) {
    for (int64_t code = 0; code < 256; ++code) {
      const Scalar number = apply(Op::Bitcast, dtype, U8, std::vector<Scalar>{code});
      EXPECT_EQ(apply(Op::Bitcast, U8, dtype, {&number, 1}), Scalar(code));
    }
  }
}

TEST(Identity, LeavesAnyValueAsItIs) {
  for (const DType dtype : {Pred, S4, U8, S32, E4M3, BF16}) {
    for (const Op op : {Op::Add, Op::Multiply, Op::Maximum, Op::Minimum, Op::And, Op::Or, Op::Xor}) {
      if (is_float(dtype) && op >= Op::And) continue;
      for (const double number : {-448, 0, 1, 448}) {
        EXPECT_EQ(of(op, dtype, to_double(host::identity_of(op, dtype)), number), as(number, dtype));
      }
    }
  }
}

TEST(Tensor, DrawsNormalFloatsAndUniformIntegers) {
  const Tensor tensor = Tensor::random({F32, {600'001}}, 7, 2);
  double sum = 0;
  double squares = 0;
  for (const double x : test::values_of(tensor)) {
    sum += x;
    squares += x * x;
  }
  EXPECT_NEAR(sum / 600'001, 0, 0.02);
  EXPECT_NEAR(squares / 600'001, 4, 0.04);
  EXPECT_EQ(Tensor::random({F32, {5}}, 7, 2).at(4), tensor.at(4));
  EXPECT_NE(Tensor::random({F32, {5}}, 8, 2).at(4), tensor.at(4));

  const auto range_of = [](DType dtype) {
    const auto [least, most] = std::ranges::minmax(test::values_of(Tensor::random({dtype, {4000}}, 1, 1e6)));
    return std::vector{least, most};
  };
  EXPECT_THAT(range_of(E4M3), testing::ElementsAre(-448, 448));
  EXPECT_THAT(range_of(S4), testing::ElementsAre(-8, 7));
  EXPECT_THAT(range_of(U8), testing::ElementsAre(0, 255));
  EXPECT_THAT(range_of(Pred), testing::ElementsAre(0, 1));
}

TEST(Tensor, RefusesWhatDoesNotFit) {
  EXPECT_THAT(error_of([] { Tensor({F32, {-1}}); }), HasSubstr("f32[-1] has a negative dimension"));
  EXPECT_THAT(error_of([] { Tensor({F32, {1LL << 40, 1LL << 40}}); }), HasSubstr("too large"));
  EXPECT_THAT(error_of([] { tensor_of({F32, {3}}, {1}); }), HasSubstr("3 elements, but 1 values"));
  EXPECT_THAT(error_of([] { Tensor({F32, {3}}).at(3); }), HasSubstr("element 3 is outside"));
}

TEST(Memory, PacksNibblesLowFirstAcrossRows) {
  const Tensor tensor = tensor_of({S4, {3, 3}}, {1, 2, 3, 4, 5, -2, 7, -8, 6});
  EXPECT_EQ(to_memory(tensor), bytes({0x21, 0x43, 0xe5, 0x87, 0x06}));
  EXPECT_EQ(from_memory(tensor.type(), {}, bytes({0x21, 0x43, 0xe5, 0x87, 0xf6})), tensor);
}

TEST(Memory, FollowsStridesAndLeavesPadding) {
  std::vector<std::byte> memory = bytes({9, 9, 9, 9, 9});
  write_memory(tensor_of({U8, {2, 2}}, {1, 2, 3, 4}), {.strides = {1, 3}}, memory);
  EXPECT_EQ(memory, bytes({1, 3, 9, 2, 4}));
  EXPECT_THAT(error_of([&] { from_memory({U8, {6}}, {}, memory); }), HasSubstr("u8[6] needs 6 bytes, but has 5"));

  for (const DType dtype : {U4, S4, BF16, F64}) {
    const Tensor tensor = Tensor::random({dtype, {3, 301, 333}}, 1);
    for (const Layout& layout : {Layout{}, Layout{{110'001, 335, 1}}, Layout{{1, 3, 905}}}) {
      EXPECT_TRUE(from_memory(tensor.type(), layout, to_memory(tensor, layout)) == tensor);
    }
  }
}

}  // namespace
}  // namespace fusemm::host
