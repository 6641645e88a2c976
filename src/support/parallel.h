#pragma once

#include <functional>

#include "support/integers.h"

namespace fusemm {

/// Calls `body(begin, end)` on all cores for ranges of at most `grain` items that cover [0, count).
/// Rethrows the first exception once every thread has stopped.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

}  // namespace fusemm
