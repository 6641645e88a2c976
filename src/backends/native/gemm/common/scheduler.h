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
  std::string count;       ///< Text, in terms of `p` and `batch`.
  bool is_routed = false;  ///< The program works the counts out, so they are expected to be a router's.
  /// Text, in terms of `p` and `row`, for the token that a row is. Empty unless the rows are gathered.
  std::string token;

  /// A bound on the size of a scheduler's Table.
  int64_t table_bytes() const { return 12 * (experts + 2) + 32; }
};

/// What kernels/gemm/common/scheduler.cuh asks of a family's configuration.
struct Scheduling {
  std::string_view scheduler;  ///< Such as "Dense".
  bool is_elastic = false, goes_down_b = false;
  int unit_steps = 1;
};

/// The members of a generated `struct Config` that choose its scheduler.
inline std::string scheduler_source(const std::optional<ExpertRows>& rows, const Scheduling& how) {
  const std::string text = format(
      "static constexpr int kExperts = {}, kUnitSteps = {};\n"
      "static constexpr bool kMasked = {}, kGathers = {}, kElastic = {}, kGoesDownB = {};\n"
      "using Scheduler = {}Scheduler<Config>;\n",
      rows ? rows->experts : 0, how.unit_steps, rows && rows->masked, rows && !rows->token.empty(), how.is_elastic,
      how.goes_down_b, how.scheduler);
  if (!rows) return text;
  return text + format(
                    "static DEVICE int count(const Arguments& p, int batch) {{ return {}; }}\n"
                    "static DEVICE int token(const Arguments& p, int row) {{ return {}; }}\n",
                    rows->count, rows->token.empty() ? "row" : rows->token);
}

}  // namespace fusemm::native
