#pragma once

#include <string>
#include <string_view>

#include "ir/dtype.h"

namespace fusemm::native {

/// One wgmma of 64 rows and 32 bytes of K.
struct Wgmma {
  int n = 8;
  DType a = DType::BF16, b = DType::BF16, accumulator = DType::F32;
  bool a_in_registers = false;
  bool a_is_mn_major = false, b_is_mn_major = false;  ///< Only for 16-bit operands in shared memory.
};

/// A struct of this name whose `issue` is the instruction, which takes an operand for each accumulator.
std::string wgmma_struct(std::string_view name, const Wgmma& wgmma);

}  // namespace fusemm::native
