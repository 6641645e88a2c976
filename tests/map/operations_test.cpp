// Every pointwise operation and conversion, on the values where implementations tend to differ.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "fusemm/evaluate.h"
#include "fusemm/program.h"
#include "ir/dtype.h"
#include "support/text.h"
#include "tests/support/gpu.h"
#include "tests/support/reference.h"
#include "tests/support/tensors.h"

namespace fusemm::map_test {
namespace {

using enum DType;

std::vector<DType> types_that(bool (*is_wanted)(DType)) {
  std::vector<DType> types;
  for (const ir::TypeInfo& type : ir::kTypes) {
    if (is_wanted(type.dtype)) types.push_back(type.dtype);
  }
  return types;
}

const std::vector<DType> kFloats = types_that(ir::is_float), kIntegers = types_that(ir::is_integer);
constexpr double kInfinity = std::numeric_limits<double>::infinity();

std::vector<double> with_negatives(std::vector<double> values) {
  const std::size_t count = values.size();
  for (std::size_t n = 0; n < count; ++n) values.push_back(-values[n]);
  return values;
}

std::vector<double> special_values(DType dtype) {
  if (ir::is_float(dtype)) return with_negatives({0, 1e-40, 0.01, 0.5, 1, 1.5, 2.5, 3, 7.25, 100, kInfinity, NAN});
  return with_negatives({0, 1, 2, 3, 4, 7, 8, 31, 32, 63, 64, 1e30});
}

/// Every code of a narrow type. For a wide one, the ties and limits of the narrower ones, with their neighbours.
Tensor conversion_inputs(DType dtype) {
  if (dtype != Pred && dtype != S4 && bits_of(dtype) <= 16) {
    Tensor codes({dtype, {1 << bits_of(dtype)}});
    const std::size_t width = ir::bytes_of(dtype, 1);
    for (std::size_t n = 0; n < codes.bytes().size(); ++n) codes.bytes()[n] = std::byte(n / width >> 8 * (n % width));
    return codes;
  }
  std::vector<double> values{0, 1e-46, 1e300, kInfinity, NAN, 464, 61440, 65520};
  for (const int exponent : {-149, -134, -128, -127, -126, -25, -17, -14, -10, -6, -2, -1, 0,  1,
                             2,    3,    7,    8,    15,   16,  24,  30,  31,  32, 55, 63, 127}) {
    for (const int tie : {1, 2, 3, 4, 8, 11, 24}) {
      for (const double nudge : {-0x1p-40, -0x1p-23, 0., 0x1p-40, 0x1p-23}) {
        values.push_back(std::ldexp(1 + std::ldexp(1, -tie) + nudge, exponent));
        values.push_back(std::ldexp(2 - std::ldexp(1, -tie) + nudge, exponent));
      }
    }
  }
  values = with_negatives(values);
  return test::tensor_of({dtype, {std::ssize(values)}}, values);
}

/// A graph with its inputs.
struct Sheet {
  Graph graph;
  std::vector<Tensor> inputs;
  std::vector<std::string> names;

  Value input(Tensor tensor) {
    inputs.push_back(std::move(tensor));
    return graph.parameter(inputs.back().type());
  }

  /// Two parameters that hold every pair of special values.
  std::pair<Value, Value> pairs(DType dtype) {
    std::vector<double> left;
    std::vector<double> right;
    for (const double a : special_values(dtype)) {
      for (const double b : special_values(dtype)) left.push_back(a), right.push_back(b);
    }
    const TensorType type{dtype, {std::ssize(left)}};
    const Value x = input(test::tensor_of(type, left));
    return {x, input(test::tensor_of(type, right))};
  }

  void output(DType operand, const std::vector<Value>& values) {
    for (std::size_t n = 0; n < values.size(); ++n) {
      graph.output(values[n]);
      names.push_back(format("output {} ({} to {})", names.size(), name_of(operand), name_of(values[n].dtype())));
    }
  }
};

bool is_same_element(const Tensor& got, const Tensor& want, int64_t index) {
  if (std::isnan(want.at(index))) return std::isnan(got.at(index));
  const std::size_t width = want.bytes().size() / want.type().elements();
  return std::ranges::equal(got.bytes().subspan(index * width, width), want.bytes().subspan(index * width, width));
}

void expect_same_bits(const Sheet& sheet) {
  const std::vector<Tensor> got = compile(sheet.graph, {.device = Device::Cuda}).run(sheet.inputs);
  const std::vector<Tensor> want = evaluate(sheet.graph, sheet.inputs);
  for (std::size_t n = 0; n < want.size(); ++n) {
    int64_t at = 0;
    while (at < want[n].type().elements() && is_same_element(got[n], want[n], at)) ++at;
    if (at == want[n].type().elements()) continue;
    ADD_FAILURE() << format("{}: element {} is {}, not {}", sheet.names[n], at, got[n].at(at), want[n].at(at));
  }
}

std::vector<Value> orderings(const Value& x, const Value& y) {
  return {equal(x, y),   not_equal(x, y), x<y, x <= y, x> y,   x >= y,
          maximum(x, y), minimum(x, y),   select(x < y, x, y), clamp(x, y, full_like(x, 1))};
}

Sheet integer_operations() {
  Sheet sheet;
  for (const DType dtype : kIntegers) {
    const auto [x, y] = sheet.pairs(dtype);
    sheet.output(dtype, orderings(x, y));
    sheet.output(dtype, {abs(x), -x, sign(x), ~x, x + y, x - y, x * y, x / y, x % y, power(x, y), x & y, x | y, x ^ y,
                         shift_left(x, y), shift_right_logical(x, y), shift_right_arithmetic(x, y)});
  }
  const auto [p, q] = sheet.pairs(Pred);
  sheet.output(Pred, orderings(p, q));
  sheet.output(Pred, {~p, p + q, p * q, p & q, p | q, p ^ q});
  return sheet;
}

Sheet exact_float_operations() {
  Sheet sheet;
  for (const DType dtype : kFloats) {
    const auto [x, y] = sheet.pairs(dtype);
    sheet.output(dtype, orderings(x, y));
    sheet.output(dtype, {abs(x), -x, sign(x), floor(x), ceil(x), round_even(x), round_away(x), is_finite(x), x + y,
                         x - y, x * y, x % y});
  }
  return sheet;
}

Sheet conversions() {
  Sheet sheet;
  const auto convert_to_all = [&](DType from) {
    const Value x = sheet.input(conversion_inputs(from));
    for (const DType to : kFloats) sheet.output(from, {convert(x, to)});
    for (const DType to : kIntegers) sheet.output(from, {convert(x, to)});
    sheet.output(from, {convert(x, Pred)});
    return x;
  };
  for (const DType from : kIntegers) convert_to_all(from);
  convert_to_all(Pred);
  for (const DType from : kFloats) {
    const Value x = convert_to_all(from);
    if (ir::is_narrow_float(from)) continue;
    sheet.output(from, {convert(clamp(x, -448, 448), E4M3), convert(clamp(x, -57344, 57344), E5M2),
                        convert(convert(x, E4M3), F32), convert(convert(x, E5M2), F32)});
  }
  const Value bytes = sheet.input(Tensor::random({U8, {1000}}, 1));
  sheet.output(U8, {bitcast(~bytes, E4M3), bitcast(~bytes, E5M2), bitcast(~bytes, S8)});
  const Value floats = sheet.input(Tensor::random({F32, {1000}}, 2));
  sheet.output(F32, {bitcast(-floats, S32), bitcast(bitcast(floats, S32) & -65536, F32)});
  return sheet;
}

TEST(GpuMapOperations, IntegersAreExact) {
  SKIP_WITHOUT_GPU();
  expect_same_bits(integer_operations());
}

TEST(GpuMapOperations, SimpleFloatOperationsAreExact) {
  SKIP_WITHOUT_GPU();
  expect_same_bits(exact_float_operations());
}

TEST(GpuMapOperations, ConversionsAreExact) {
  SKIP_WITHOUT_GPU();
  expect_same_bits(conversions());
}

TEST(GpuMapOperations, FunctionsAreAccurateToTheirType) {
  SKIP_WITHOUT_GPU();
  std::vector<test::Case> cases;
  for (const DType dtype : {E5M2, F16, BF16, F32, F64}) {
    Sheet sheet;
    const auto [x, y] = sheet.pairs(dtype);
    sheet.output(dtype, {exp(x), expm1(x), log(x), log1p(x), logistic(x), tanh(x), erf(x), erfc(x), sqrt(x), rsqrt(x),
                         cbrt(x), sin(x), cos(x), tan(x), x / y, power(x, y), atan2(x, y)});
    cases.push_back({std::string(name_of(dtype)), sheet.graph, {.device = Device::Cuda}, sheet.inputs});
  }
  test::expect_all_match_reference(cases);
}

}  // namespace
}  // namespace fusemm::map_test
