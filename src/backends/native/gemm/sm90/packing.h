#pragma once

#include <array>
#include <string>
#include <variant>

#include "plan/packing.h"

namespace fusemm::native::sm90 {

/// In the order of the mixed-input loader's tensor maps.
inline std::array<std::optional<plan::Factor>, 3> factors_of(const plan::WeightFormat& format) {
  return {format.scale, format.zero, format.offset};
}

/// The layout in which the mixed-input main loop reads such weights, or why it cannot decode them.
std::variant<plan::Packing, std::string> packing(const plan::WeightUse& use);

}  // namespace fusemm::native::sm90
