#pragma once

#include <array>
#include <functional>
#include <string>
#include <vector>

#include "fusemm/experts.h"
#include "tests/support/reference.h"

namespace fusemm::experts_test {

enum class Format : std::uint8_t { Bf16, Fp8Tensor, Fp8Row, Fp8Block, Int4, Mxfp4, Fp8Weights };
inline constexpr std::array kFormats{Format::Bf16, Format::Fp8Tensor, Format::Fp8Row,    Format::Fp8Block,
                                     Format::Int4, Format::Mxfp4,     Format::Fp8Weights};

std::string name_of(Format format);

/// Makes a graph and its inputs together.
class Layer {
 public:
  test::Case made;

  Value input(Tensor tensor, bool constant = false);
  /// [T, K] for a matmul with such weights. `arrange` takes each input that has a row for each token.
  Value tokens(Format format, const Shape& shape, const std::function<Value(Tensor)>& arrange);
  /// Constant [G, N, K], dequantized. Their matmuls with values near 1 are near 1.
  Value weights(Format format, const Shape& shape);
};

enum class Epilogue : std::uint8_t { None, BiasRelu, Gated, GatedRequantized };

struct MatmulSpec {
  Format format = Format::Bf16;
  bool masked = false;
  std::vector<double> counts;
  int64_t m = 1, n = 1, k = 1;
  Epilogue epilogue = Epilogue::None;
  int64_t tokens = 0;  ///< Unless 0, the rows are gathered from so many, by indices of which some are out of range.
};

/// The counts are parameter 0. The rows that no group has hold NaN, as do their scales.
test::Case case_of(const MatmulSpec& matmul, const Options& options);

/// A case of one matmul, forced onto each of an H100's kernels for it that start with `prefix`.
std::vector<test::Case> on_each_kernel(const test::Case& each, std::string_view prefix);

/// For five groups: even, uneven, one alone, none, negative, and far too many.
std::vector<std::vector<double>> hostile_counts(int64_t m, bool masked);

}  // namespace fusemm::experts_test
