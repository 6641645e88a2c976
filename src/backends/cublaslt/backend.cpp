#include "backends/cublaslt/backend.h"

#include <algorithm>
#include <array>

#include "backends/cublaslt/call.h"
#include "cuda/library.h"
#include "plan/library_call.h"
#include "support/text.h"

namespace fusemm::cublaslt {
namespace {

constexpr int kHeuristics = 4;

plan::Slowdown slowdown_of(const Call& call) {
  // These two miss the kernels that were written for the GPU. The factors are guesses, where the rest were fitted.
  if (call.a.dtype == DType::S8 && !call.is_k_major()) return {.memory = 2, .compute = 16};
  if (call.alignment() < 16) return {.memory = 2, .compute = 6};
  const auto varies = [](const std::optional<Scale>& scale) { return scale && scale->mode != ScaleMode::Tensor; };
  if (varies(call.a_scale) || varies(call.b_scale)) return {.memory = 1.35, .compute = 1.85};
  if (bits_of(call.a.dtype) == 8) return {.compute = call.is_fp8() && call.precision == Precision::Fast ? 1.31 : 1.41};
  return {};
}

/// With fewer tiles than SMs, an H100 took up to 1.7 times as long for one M as for the next, and up to 1.4 times with
/// a ragged tile among few. These lie about halfway.
double underfill_of(const plan::Request& request) {
  constexpr int64_t kTile = 128, kFewRows = 16, kFewTiles = 9;
  const auto& matmul = std::get<plan::Matmul>(request.step.work);
  const double tiles = static_cast<double>(matmul.batch) * static_cast<double>(ceil_div(matmul.m, kTile)) *
                       static_cast<double>(ceil_div(matmul.n, kTile));
  if (matmul.m > kFewRows && tiles < request.target.sm_count) return 1.3;
  return matmul.m > kTile && matmul.m < kFewTiles * kTile && matmul.m % kTile != 0 ? 1.2 : 1;
}

/// Where no kernel has the epilogue, a second one applies it to the stored result. An H100 did so for a residual, a
/// bias and GELU at an odd K. Either K or the residual may be the cause, so both count.
bool may_take_two_passes(const Call& call) {
  const auto is_ragged = [](const plan::Matrix& matrix) {
    return matrix.alignment() < 16 || ir::bytes_of(matrix.dtype, matrix.line_length) % 16 != 0;
  };
  const bool has_gelu = call.activation == Activation::Gelu;
  if (has_gelu && call.c) return true;
  return (has_gelu || call.bias) &&
         std::ranges::any_of(std::array{call.a, call.b, call.c.value_or(call.d), call.d}, is_ragged);
}

/// How the library's epilogue would differ from the graph's, or null.
const char* fault_of(const Call& call) {
  // On an H100, its FP8 kernels pass NaN on, and some of the others give 0.
  if (call.activation == Activation::Relu && !call.is_fp8()) return "cuBLASLt's ReLU drops NaN, but for FP8 operands";
  // For an f32 result the library sums s8 products as floats, in parts, and scales each part.
  if (call.a.dtype == DType::S8 && (call.alpha != 1 || call.c))
    return "cuBLASLt rounds the parts of an integer sum that it scales or adds to";
  if (bits_of(call.d.dtype) <= 16 && may_take_two_passes(call))
    return "cuBLASLt may round the sum before its bias or GELU, if rows are unaligned or GELU follows a residual";
  if (call.activation == Activation::Gelu && call.d.dtype == DType::F32)
    return "cuBLASLt does not promise a GELU as exact as an f32 result";
  return nullptr;
}

}  // namespace

plan::Offer offer(const plan::Request& request) {
  Call call;
  if (auto reason = cuda::failure_of([&] { call = make_call(request); })) return plan::Offer::refuse(*reason);
  if (const char* fault = fault_of(call)) return plan::Offer::refuse_epilogue(fault);

  const int64_t scratch_bytes = plan::library_scratch_bytes(std::get<plan::Matmul>(request.step.work));
  const double us = plan::library_time_us(request, slowdown_of(call)) * underfill_of(request);
  plan::Offer offer;
  for (int rank = 0; rank < kHeuristics; ++rank) {
    offer.candidates.push_back({.kernel = format("cublasLtMatmul {} heuristic={}", describe(call), rank),
                                .estimated_us = us * (1 + 0.1 * rank),
                                .scratch_bytes = scratch_bytes,
                                .load = [=] { return load(call, rank, scratch_bytes); }});
  }
  return offer;
}

}  // namespace fusemm::cublaslt
