#include "compiler/placement.h"

#include <algorithm>

#include "compiler/arena.h"

namespace fusemm::compiler {

Placement place(const Lowering& lowering, std::span<const Call> calls) {
  constexpr int64_t kUnplaced = -1;
  const std::vector<plan::Buffer>& buffers = lowering.plan.buffers;
  std::vector<const Call*> last_use(buffers.size());
  for (const Call& call : calls) {
    for (const plan::BufferId id : call.buffers) {
      if (buffers[id].role == plan::Buffer::Role::Temporary) last_use[id] = &call;
    }
  }

  Placement placement{.temporaries = std::vector(buffers.size(), kUnplaced)};
  Arena arena;
  for (const Call& call : calls) {
    for (const plan::BufferId id : call.buffers) {
      int64_t& offset = placement.temporaries[id];
      if (last_use[id] != nullptr && offset == kUnplaced) offset = arena.allocate(buffers[id].bytes);
    }
    const plan::Candidate& candidate = lowering.jobs[call.job].choice.best().candidate;
    placement.scratch.push_back(arena.allocate(candidate.scratch_bytes));
    placement.state_bytes = std::max(placement.state_bytes, candidate.state_bytes);

    arena.release(placement.scratch.back(), candidate.scratch_bytes);
    for (const plan::BufferId id : call.buffers) {
      if (last_use[id] == &call) arena.release(placement.temporaries[id], buffers[id].bytes);
    }
  }
  placement.workspace_bytes = arena.size();
  return placement;
}

}  // namespace fusemm::compiler
