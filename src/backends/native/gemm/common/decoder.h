#pragma once

#include <string>

#include "plan/packing.h"

namespace fusemm::native {

/// A type of kernels/gemm/common/decoders.cuh, or else why none gives these weights exactly.
struct Decoder {
  std::string type, refusal;
};

Decoder decoder_for(const plan::WeightUse& use);

}  // namespace fusemm::native
