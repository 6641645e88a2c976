#pragma once

#include <string>
#include <variant>

#include "plan/packing.h"

namespace fusemm::native {

/// How codes become an MMA's operand.
struct Decoder {
  std::string type;            ///< Of kernels/gemm/common/decoders.cuh.
  std::string scaling;         ///< Of kernels/gemm/common/weight_scaling.cuh.
  bool takes_zero = true;      ///< Or else the main loop subtracts the zero point after it.
  bool needs_scaling = false;  ///< Its gain is too small for the tensor cores, until the weights are scaled.
  bool folds_scale = false;    ///< Its own FMA also scales the weights.
  /// What it needs for each register beyond the two instructions of 4-bit integers.
  double extra_instructions = 0;
};

/// Or why none gives these weights exactly.
std::variant<Decoder, std::string> decoder_for(const plan::WeightUse& use);

}  // namespace fusemm::native
