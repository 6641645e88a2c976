#include <algorithm>
#include <cmath>

#include "eval/elements.h"
#include "fusemm/evaluate.h"
#include "support/text.h"
#include "tests/support/expected.h"

namespace fusemm::test {
namespace {

constexpr int64_t kMostListed = 8;
// Kernels may flush subnormals on the way.
constexpr double kNegligible = 0x1p-100;

bool is_allowed(double got, double want, double low, double high) {
  if (std::isnan(got)) return std::isnan(want) || (low == -HUGE_VAL && high == HUGE_VAL);
  return got == want || (got >= low - kNegligible && got <= high + kNegligible);
}

// 1 for each element that is wrong.
Tensor faults_of(const Tensor& got, const Expected& expected) {
  const DType dtype = got.type().dtype;
  const bool is_exact_integer = !expected.bounds && !ir::is_float(dtype);
  const Tensor& low = expected.bounds ? expected.bounds->low : expected.value;
  const Tensor& high = expected.bounds ? expected.bounds->high : expected.value;
  const std::array tensors{&got, &expected.value, &low, &high};
  return eval::generate({DType::Pred, got.type().shape}, [&](int64_t first, std::span<host::Lane> faults) {
    std::array<eval::Chunk, 4> in;
    for (std::size_t t = 0; t < in.size(); ++t) {
      eval::read_as(is_exact_integer ? dtype : DType::F64, *tensors[t], first, std::span(in[t]).first(faults.size()));
    }
    for (std::size_t i = 0; i < faults.size(); ++i) {
      const bool allowed = is_exact_integer ? in[0][i].whole == in[1][i].whole
                                            : is_allowed(in[0][i].real, in[1][i].real, in[2][i].real, in[3][i].real);
      faults[i].whole = allowed ? 0 : 1;
    }
  });
}

Shape position_of(int64_t index, Shape shape) {
  for (auto size = shape.rbegin(); size != shape.rend(); ++size) {
    const int64_t coordinate = index % *size;
    index /= std::exchange(*size, coordinate);
  }
  return shape;
}

std::string describe_element(const Tensor& got, const Expected& expected, int64_t index) {
  const std::string range = expected.bounds ? format(", from {:.9g} to {:.9g}", expected.bounds->low.at(index),
                                                     expected.bounds->high.at(index))
                                            : "";
  return format("\n  [{}] is {:.9g}; expected {:.9g}{}", join(position_of(index, got.type().shape), ","), got.at(index),
                expected.value.at(index), range);
}

}  // namespace

testing::AssertionResult matches(const Tensor& got, const Expected& expected) {
  const TensorType& type = expected.value.type();
  if (got.type() != type) return testing::AssertionFailure() << to_string(got.type()) << " is not " << to_string(type);
  const Tensor faults = faults_of(got, expected);
  const std::span<const std::byte> flags = faults.bytes();
  int64_t wrong = 0;
  Shape from = type.shape;
  Shape to(from.size());
  std::string examples;
  for (int64_t index = 0; index < std::ssize(flags); ++index) {
    if (flags[index] == std::byte{0}) continue;
    if (++wrong <= kMostListed) examples += describe_element(got, expected, index);
    const Shape position = position_of(index, type.shape);
    for (std::size_t i = 0; i < position.size(); ++i) {
      from[i] = std::min(from[i], position[i]);
      to[i] = std::max(to[i], position[i]);
    }
  }
  if (wrong == 0) return testing::AssertionSuccess();
  return testing::AssertionFailure() << format("{} of the {} elements of {} are wrong, from [{}] to [{}] ({}):{}",
                                               wrong, flags.size(), to_string(type), join(from, ","), join(to, ","),
                                               to_string(compare(got, expected.value)), examples);
}

testing::AssertionResult matches(std::span<const Tensor> got, std::span<const Expected> expected) {
  if (got.size() != expected.size())
    return testing::AssertionFailure() << got.size() << " results, not " << expected.size();
  std::string complaints;
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (const auto result = matches(got[i], expected[i]); !result)
      complaints += format("out{}: {}\n", i, result.message());
  }
  return complaints.empty() ? testing::AssertionSuccess() : testing::AssertionFailure() << complaints;
}

}  // namespace fusemm::test
