#pragma once

#include <string>

#include "support/integers.h"

namespace fusemm::compiler {

/// "70 ns", "7.12 us", "1.40 ms".
std::string time_text(double us);
/// "512 B", "16.8 MB"; with another unit, "2.15 GFLOP".
std::string amount_text(double amount, std::string_view unit);
/// "1 step", "3 steps".
std::string count_text(int64_t count, std::string_view noun);
/// "M=16 N=4096 K=7168" for a matmul, "16 x 4096" for a map.
std::string sizes_text(std::string_view kind, int64_t batch, int64_t m, int64_t n, int64_t k);

}  // namespace fusemm::compiler
