#pragma once

#include <optional>
#include <string>

#include "support/text.h"

// The host's side of the tile schedulers (kernels/gemm/common).
namespace fusemm::native {

inline constexpr int64_t kMostExperts = 1024;

/// Token counts that only the device knows.
struct ExpertRows {
  int64_t experts = 0;
  bool masked = false;
  std::string count;  ///< Text, in terms of `p` and `batch`.

  /// A bound on the size of GroupedScheduler::Table.
  int64_t table_bytes() const { return 12 * (experts + 2) + 32; }
};

/// The members of a generated `struct Config` that choose its scheduler.
inline std::string scheduler_source(const std::optional<ExpertRows>& rows) {
  const std::string text = format(
      "static constexpr int kExperts = {};\nstatic constexpr bool kMasked = {};\nusing Scheduler = "
      "{}Scheduler<Config>;\n",
      rows ? rows->experts : 0, rows && rows->masked, rows ? "Grouped" : "Dense");
  if (!rows) return text;
  return text + format("static DEVICE int count(const Arguments& p, int batch) {{ return {}; }}\n", rows->count);
}

}  // namespace fusemm::native
