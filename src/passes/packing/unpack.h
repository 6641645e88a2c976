#pragma once

#include <optional>

#include "plan/plan.h"

namespace fusemm::passes {

/// The plan that gets a constant parameter back from the packed buffers, as its only result. It writes just the
/// elements that the prepare steps kept, and is empty if they kept none.
std::optional<plan::Plan> unpacking(const plan::Plan& plan, int parameter);

}  // namespace fusemm::passes
