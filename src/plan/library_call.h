#pragma once

#include "plan/backend.h"

// What a matmul costs when one of NVIDIA's libraries runs it. Both must be known before the library is asked.
namespace fusemm::plan {

/// The 32 MiB that NVIDIA recommends, or less where no split of the sum could use so much.
int64_t library_scratch_bytes(const Matmul& matmul);

/// How many times longer than the GPU's limits a library takes to move the bytes and to multiply.
struct Slowdown {
  double memory = 1.03;
  double compute = 1.23;
};

/// Fitted, with the default Slowdown, to cuBLASLt's bf16 kernels on an H100.
double library_time_us(const Request& request, const Slowdown& slowdown);

}  // namespace fusemm::plan
