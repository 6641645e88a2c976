#include "backends/native/gemm/sm90/packing.h"

#include <cmath>

#include "backends/native/gemm/common/fragment_order.h"
#include "support/text.h"

namespace fusemm::native::sm90 {
namespace {

std::string refusal_of(const plan::WeightUse& use) {
  const auto& [codes, scale, zero, offset, constant_zero] = use.weights;
  const DType a = use.activations.codes;
  if (!ir::is_int4(codes) || !(ir::is_fp8(a) || (ir::is_half(a) && use.compute == a)))
    return format("the tuned kernels do not multiply {} by {}", name_of(a), name_of(codes));
  if (!use.activations.is_plain()) return "the activations of 4-bit weights have a zero point, or scales along K";
  for (const std::optional<plan::Factor>& factor : {scale, zero, offset}) {
    if (!factor) continue;
    if (factor->k != 32 && factor->k % 64 != 0)
      return format("the weights have groups of {}, not 32 or a multiple of 64", factor->k);
    if (factor->dtype == DType::F64) return "the weights' groups have f64 values";
    if (use.batch == 1 && factor->batches != 0) return "the weights' groups are not batched as the codes are";
  }
  // The decoders are exact while the whole zero point is a small integer, and code - zero is within 16 for FP8.
  const double least = codes == DType::S4 ? -8 : 0;
  const bool in_range = constant_zero >= (zero ? 0 : least) && constant_zero <= (zero ? 1 : least + 16);
  if (zero && zero->dtype == DType::S4 && least == 0) return "the codes are unsigned and their zero point is not";
  if (constant_zero != std::round(constant_zero) || !in_range)
    return format("the zero point {} is not one of the 4-bit codes", constant_zero);
  if (!ir::is_fp8(a)) return "";
  if (offset || (zero && zero->dtype != codes))
    return "with FP8 activations the weights can have only a 4-bit zero point, and no offset";
  return use.compute == DType::E4M3 ? "" : "the weights less their zero point are not exact in FP8";
}

}  // namespace

std::variant<plan::Packing, std::string> packing(const plan::WeightUse& use) {
  if (std::string refusal = refusal_of(use); !refusal.empty()) return refusal;
  const auto grouped = [&](const std::optional<plan::Factor>& factor) {
    return factor ? std::optional(plan::group_major(*factor, use)) : std::nullopt;
  };
  const FragmentOrder order{use.batch, use.n, use.k, ir::is_fp8(use.activations.codes)};
  return plan::Packing{order.arrangement(), grouped(use.weights.scale), grouped(use.weights.zero),
                       grouped(use.weights.offset)};
}

}  // namespace fusemm::native::sm90
