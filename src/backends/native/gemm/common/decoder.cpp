#include "backends/native/gemm/common/decoder.h"

#include <cmath>

#include "support/text.h"

namespace fusemm::native {
namespace {

/// These are exact while the whole zero point is a small integer, and code - zero is within 16 for FP8.
Decoder int4_decoder(const plan::WeightUse& use) {
  const auto& [codes, scale, zero, offset, constant_zero] = use.weights;
  const DType activations = use.activations.codes;
  const bool is_signed = codes == DType::S4;
  const double least = is_signed ? -8 : 0;
  const bool in_range = constant_zero >= (zero ? 0 : least) && constant_zero <= (zero ? 1 : least + 16);
  if (zero && zero->dtype == DType::S4 && !is_signed)
    return {.refusal = "the codes are unsigned and their zero point is not"};
  if (constant_zero != std::round(constant_zero) || !in_range)
    return {.refusal = format("the zero point {} is not one of the 4-bit codes", constant_zero)};
  if (ir::is_half(activations)) return {format("Int4ToHalf<{}, {}>", ir::info(activations).device, is_signed)};
  if (offset || (zero && zero->dtype != codes))
    return {.refusal = "with FP8 activations the weights can have only a 4-bit zero point, and no offset"};
  if (use.compute != DType::E4M3) return {.refusal = "the weights less their zero point are not exact in FP8"};
  return {is_signed && !zero && constant_zero == 0 ? "SymmetricInt4ToFp8" : format("Int4ToFp8<{}>", is_signed)};
}

}  // namespace

Decoder decoder_for(const plan::WeightUse& use) {
  const DType codes = use.weights.codes, activations = use.activations.codes;
  const bool has_mma = ir::is_fp8(activations) || (ir::is_half(activations) && use.compute == activations);
  if (has_mma && ir::is_int4(codes)) return int4_decoder(use);
  return {.refusal = format("the tuned kernels do not multiply {} by {}", name_of(activations), name_of(codes))};
}

}  // namespace fusemm::native
