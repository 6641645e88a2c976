#pragma once

#include <gtest/gtest.h>

#include "cuda/device.h"

/// The first line of every test in a suite whose name starts with Gpu.
#define SKIP_WITHOUT_GPU()                                                                 \
  do {                                                                                     \
    if (const auto reason = ::fusemm::cuda::unavailable_reason()) GTEST_SKIP() << *reason; \
  } while (false)
