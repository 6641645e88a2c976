#pragma once

#include "backends/cublaslt/call.h"

namespace fusemm::cublaslt {

/// Takes the algorithm that cuBLASLt's heuristics rank at `rank`, counting from 0. Throws if there is none.
plan::Launcher load(const Call& call, int rank, int64_t scratch_bytes);

}  // namespace fusemm::cublaslt
