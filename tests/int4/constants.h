#pragma once

#include "tests/support/reference.h"

namespace fusemm::test {

/// Quantized layers with constants of every type and arrangement. Their sizes need no padding.
std::vector<Case> layers_of_every_constant();

}  // namespace fusemm::test
