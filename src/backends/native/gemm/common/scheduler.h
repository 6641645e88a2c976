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

/// The members of a generated `struct Config` that choose its scheduler, such as "Dense".
inline std::string scheduler_source(const std::optional<ExpertRows>& rows, std::string_view scheduler,
 bool is_elastic = false) {
  const std::string text = format(
      "static constexpr int kExperts = {};\nstatic constexpr bool kMasked = {}, kGathers = {}, kElastic = {};\n"
      "using Scheduler = {}Scheduler<Config>;\n",
      rows ? rows->experts : 0, rows && rows->masked, rows && !rows->token.empty(), is_elastic, scheduler);
  if (!rows) return text;
  return text + format(
                    "static DEVICE int count(const Arguments& p, int batch) {{ return {}; }}\n"
                    "static DEVICE int token(const Arguments& p, int row) {{ return {}; }}\n",
                    rows->count, rows->token.empty() ? "row" : rows->token);
}

}  // namespace fusemm::native
