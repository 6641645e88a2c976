#pragma once

#include <string>
#include <variant>

#include "plan/packing.h"

namespace fusemm::native::sm90 {

/// The layout in which the mixed-input main loop reads such weights, or why it cannot decode them.
std::variant<plan::Packing, std::string> packing(const plan::WeightUse& use);

}  // namespace fusemm::native::sm90
