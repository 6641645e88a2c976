#pragma once

#include <string>

#include "compiler/lowering.h"

namespace fusemm::compiler {

/// A digest of how a plan fills its packed buffers. Plans with the same one can share their packed weights.
std::string packing_fingerprint(const Lowering& lowering);

}  // namespace fusemm::compiler
