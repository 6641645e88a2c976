#pragma once

#include <variant>
#include <vector>

#include "plan/expression.h"

namespace fusemm::plan {

/// For each row of scores, the columns of the k largest, as host/routing.h orders them. Every size is at least 1.
struct TopK {
  int64_t rows = 1, columns = 1, k = 1;
  Access scores;
  Access indices;  ///< S32, with k columns.

  Point extent() const { return {1, rows, columns}; }
  Point result_extent() const { return {1, rows, k}; }
  bool operator==(const TopK&) const = default;
};

/// Sorts the tokens' k choices each by their experts, into the tables of host/routing.h. Every size is at least 1.
struct Sort {
  int64_t tokens = 1, k = 1, experts = 1;
  Access indices;  ///< Integers.
  Access tables;   ///< S32, over Column.

  Point extent() const { return {1, tokens, k}; }
  Point result_extent() const { return {1, 1, experts + ir::kRouteTables * tokens * k}; }
  bool operator==(const Sort&) const = default;
};

/// The small work between a router and its experts, in one launch. None of its maps has a grid maximum or scatters.
struct Route {
  using Stage = std::variant<Map, TopK, Sort>;

  /// They run in order, and each may read what those before it wrote. At least one is no map.
  std::vector<Stage> stages;
  /// Maps that depend on nothing else in the step, and on which nothing in it depends, such as a quantization.
  std::vector<Map> beside;

  /// That of the first stage that is no map.
  Point extent() const;
  bool operator==(const Route&) const = default;
};

/// Calls `visit` for each stage, as its own type, and then for each map beside them.
void for_each_stage(auto& route, const auto& visit) {
  for (auto& stage : route.stages) std::visit(visit, stage);
  for (auto& map : route.beside) visit(map);
}

}  // namespace fusemm::plan
