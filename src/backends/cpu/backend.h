#pragma once

#include "plan/backend.h"

namespace fusemm::cpu {

/// Interprets any step on host pointers, and returns when it is done. Matmuls and float sums are accumulated in
/// double, and results do not depend on the number of threads. It needs no scratch and no state: its threads take a few
/// tiles' worth of memory from the heap, and a grid maximum takes one float for each of its values.
plan::Offer offer(const plan::Request& request);

/// What the candidate's launcher does. `buffers` and `rows` are as in plan::Bindings.
void run(const plan::Step& step, std::span<void* const> buffers, int64_t rows = 0);

}  // namespace fusemm::cpu
