#pragma once

#include <optional>
#include <string>

#include "backends/cublaslt/menu.h"
#include "plan/matrix.h"

namespace fusemm::cublaslt {

/// What one factor covers.
enum class ScaleMode : std::uint8_t { Tensor, Row, Block1x128, Block128x128 };

/// f32 factors in device memory: the caller's, or else `count` copies of a constant that the back end holds.
struct Scale {
  std::optional<plan::Address> address;
  float constant = 1;
  int64_t count = 1;
  ScaleMode mode = ScaleMode::Tensor;
};

/// The arguments of one cublasLtMatmul, in cuBLAS's names. Its matrices are column-major, so its m runs along the
/// result's lines. For a row-major result it computes the transpose: its A is our right operand, and its m our N.
struct Call {
  int64_t batch = 1;
  plan::Matrix a, b, d;
  std::optional<plan::Matrix> c;
  Precision precision = Precision::Precise;

  double alpha = 1, beta = 0;
  std::optional<Scale> a_scale, b_scale, d_scale;
  std::optional<plan::Address> bias;
  DType bias_dtype = DType::BF16;
  Activation activation = Activation::None;
  std::optional<plan::Address> amax;

  bool is_fp8() const { return ir::is_fp8(a.dtype); }
  /// An operand's Column axis is K.
  bool transposes_a() const { return a.inner == plan::Column; }
  bool transposes_b() const { return b.inner == plan::Row; }
  bool is_k_major() const { return transposes_a() && !transposes_b(); }
  /// The least of A's, B's and D's.
  int64_t alignment() const;
  /// C has a type even where it is not read.
  DType c_dtype() const;
};

/// Applies cuBLASLt's documented rules. Throws an Error that names the one that the step breaks.
Call make_call(const plan::Request& request);

/// Such as "f8e4m3fn*f8e4m3fn->bf16 TN fast scales bias relu".
std::string describe(const Call& call);

/// Takes the algorithm that cuBLASLt's heuristics rank at `rank`, counting from 0. Throws if there is none.
plan::Launcher load(const Call& call, int rank, int64_t scratch_bytes);

}  // namespace fusemm::cublaslt
