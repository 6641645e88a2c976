#pragma once

#include <string>
#include <vector>

#include "passes/analysis/index.h"
#include "passes/analysis/traits.h"
#include "passes/fusion/options.h"

namespace fusemm::passes {

inline constexpr int kNoGroup = -1;
/// A map that is free to choose its rows makes them at least this long.
inline constexpr int64_t kMinColumns = 32;

/// A step that a matmul, attention, a scatter, routing or a reduction calls for. Groups run in order.
struct FusionGroup {
  NodeId anchor = 0;
  Point extent{};
  std::string note;
  /// The length of the blocks that it reduces, if it does, and the axis that they lie along.
  int64_t block = 0;
  Axis block_axis = Column;
  /// A second matmul, which has the anchor's operand on one side; or attention's other result.
  std::optional<NodeId> partner;
  int shared_side = 0;
};

/// What a value is one of: for each point, for each block of a row, for each row, or a grid maximum.
enum class Level : std::uint8_t { Point, Block, Row, Grid };

struct Placement {
  /// The last group that the instruction depends on. Prepare groups count only for constants.
  int group = kNoGroup;
  /// Which element of it that group has in hand at each point. Unknown if the group cannot compute it all, each
  /// element once; any later step then can.
  Index home = Index::unknown();
  Level level = Level::Point;
  /// For a reduce: the element of its operand at each point.
  Index source;
  /// Without a home but after a group: the instruction at which the home was lost.
  NodeId obstacle = 0;
  /// Whether later steps read it from memory. If not, they make it again from what they read anyway.
  bool is_materialized = false;
  /// Whether it depends on a reduction of blocks in its group.
  bool follows_block = false;

  bool has_home() const { return home.is_known(); }
};

struct Schedule {
  std::vector<FusionGroup> groups;
  std::vector<Placement> placements;
};

/// Follows each matmul and reduction forward for as long as every element stays at one point of its step. An
/// instruction joins only the last group that it depends on, so there can be no cycle.
Schedule schedule(const ir::Graph& graph, const std::vector<Traits>& traits, const FusionLimits& limits,
                  bool batch_invariant);

}  // namespace fusemm::passes
