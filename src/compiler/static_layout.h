#pragma once

#include <vector>

#include "compiler/lowering.h"
#include "fusemm/program.h"

namespace fusemm::compiler {

/// The buffers that outlast a run: each weight's packed ones share a block of memory, and the literals another.
/// Plans that give a weight the same digest fill its block alike.
struct StaticLayout {
  /// Throws if a prepare step reads two weights.
  explicit StaticLayout(const Lowering& lowering);

  std::vector<WeightSpec> weights;
  WeightSpec whole;              ///< The weights one after another.
  std::vector<int> owners;       ///< By the plan's BufferId: the weight of a packed buffer.
  std::vector<int64_t> offsets;  ///< Likewise: its place in the block.
  int64_t literal_bytes = 0;
};

}  // namespace fusemm::compiler
