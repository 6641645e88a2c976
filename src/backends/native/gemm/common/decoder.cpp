#include "backends/native/gemm/common/decoder.h"

#include <cmath>

#include "support/text.h"

namespace fusemm::native {
namespace {

using enum DType;
using Answer = std::variant<Decoder, std::string>;

std::string_view device_name(DType dtype) { return ir::info(dtype).device; }

/// f16 has a short range, so a scale of another type may lie outside it where the weights do not.
Decoder scaled(const plan::WeightUse& use, Decoder decoder, bool has_gain = false) {
  const DType half = use.activations.codes;
  const std::optional<plan::Factor>& scale = use.weights.scale;
  decoder.scaling = format("OneFactor<{}>", device_name(half));
  if (scale && half == F16 && (has_gain || !ir::holds(F16, scale->dtype))) {
    decoder.scaling = "TwoFactors";
    ++decoder.extra_instructions;
  }
  return decoder;
}

/// These are exact while the whole zero point is one of the codes, or the integer after the last.
Answer integer_decoder(const plan::WeightUse& use) {
  const auto& [codes, scale, zero, offset, constant_zero, has_table] = use.weights;
  const DType activations = use.activations.codes;
  const bool is_signed = !ir::is_unsigned(codes);
  const int bits = bits_of(codes);
  // One with fewer bits or another sign can be in range too, but is rare.
  const bool takes_zero = !zero || zero->dtype == codes;
  const ir::Range allowed = zero ? ir::Range{0, 1} : ir::Range{ir::lowest(codes), ir::largest(codes) + 1};
  if (constant_zero != std::round(constant_zero) || !allowed.contains({constant_zero, constant_zero}))
    return format("the zero point {} is not one of the {}-bit codes", constant_zero, bits);
  // The offset cancels most of the product, and would leave the roundings of both.
  const auto is_rounded = [&](const std::optional<plan::Factor>& factor) {
    return factor && !ir::holds(BF16, factor->dtype);
  };
  if (bits == 8 && activations == BF16 && offset && (is_rounded(offset) || is_rounded(scale)))
    return "8-bit weights with an offset would lose too much, unless it and their scale are bf16 too";
  if (ir::is_half(activations)) {
    const std::string type = format("Int{}ToHalf<{}, {}>", bits, device_name(activations), is_signed);
    const bool is_symmetric = !zero && !offset && constant_zero == (is_signed ? 0 : 1 << (bits - 1));
    if (is_symmetric && scale && activations == BF16)
      return Decoder{.type = type, .scaling = format("SymmetricFactor<{}>", bits), .folds_scale = true};
    return scaled(use, {.type = type, .takes_zero = takes_zero});
  }
  if (offset || !takes_zero) return "with FP8 activations the weights can have only a 4-bit zero point, and no offset";
  if (use.compute != E4M3) return "the weights less their zero point are not exact in FP8";
  // It scales partial sums, never weights.
  return Decoder{is_signed && !zero && constant_zero == 0 ? "SymmetricInt4ToFp8" : format("Int4ToFp8<{}>", is_signed),
                 "OneFactor<f16>"};
}

Decoder e2m1_decoder(const plan::WeightUse& use) {
  const auto& [codes, scale, zero, offset, constant_zero, has_table] = use.weights;
  const std::string_view half = device_name(use.activations.codes);
  const auto type = [&](bool rescales) { return format("E2m1ToHalf<{}, {}>", half, rescales); };
  if (scale && (scale->dtype == E4M3 || scale->dtype == E8M0) && !zero && !offset) {
    return {.type = type(false),
            .scaling = format("{}<{}>", scale->dtype == E4M3 ? "Nvfp4Factor" : "Mxfp4Factor", half),
            .needs_scaling = true,
            .extra_instructions = 2};
  }
  const bool rescales = use.activations.codes == BF16 || zero || offset;
  return scaled(use, {.type = type(rescales), .takes_zero = !zero, .extra_instructions = rescales ? 2.5 : 1.5},
                /*has_gain=*/!rescales);
}

}  // namespace

Answer decoder_for(const plan::WeightUse& use) {
  const plan::WeightFormat& weights = use.weights;
  const DType codes = weights.codes, activations = use.activations.codes;
  const bool is_half = ir::is_half(activations) && use.compute == activations;
  const bool is_integer = ir::is_integer(codes) && !weights.has_table;
  if (is_integer && (is_half ? bits_of(codes) <= 8 : ir::is_fp8(activations) && ir::is_int4(codes)))
    return integer_decoder(use);
  if (!is_half || !(ir::is_fp8(codes) || codes == E2M1 || weights.has_table)) {
    return format("the tuned kernels do not multiply {} by {}", name_of(activations),
                  weights.has_table ? "a table's numbers" : name_of(codes));
  }
  if (weights.constant_zero != 0) return "the weights have a constant zero point, but are not integers";
  if (weights.has_table) {
    const std::string type = format("TableToHalf<{}, {}>", device_name(activations), bits_of(codes));
    return scaled(use, {.type = type, .takes_zero = !weights.zero, .extra_instructions = 4});
  }
  if (codes == E2M1) return e2m1_decoder(use);
  const std::string type = format("Fp8ToHalf<{}, {}>", device_name(activations), device_name(codes));
  return scaled(use,
                {.type = type, .takes_zero = !weights.zero, .extra_instructions = activations == BF16 ? 2.0 : 0.0});
}

}  // namespace fusemm::native
