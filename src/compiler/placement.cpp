#include "compiler/placement.h"

#include <algorithm>

#include "compiler/memory.h"
#include "support/integers.h"

namespace fusemm::compiler {

int64_t Arena::allocate(int64_t bytes) {
  bytes = round_up(bytes, kAlignment);
  if (bytes == 0) return 0;
  if (const auto best_fit = gaps_by_size_.lower_bound({bytes, 0}); best_fit != gaps_by_size_.end()) {
    const auto [gap_bytes, offset] = *best_fit;
    remove_gap(offset, gap_bytes);
    if (gap_bytes > bytes) add_gap(offset + bytes, gap_bytes - bytes);
    return offset;
  }
  int64_t offset = size_;
  if (!gaps_.empty()) {
    const auto [last_offset, last_bytes] = *gaps_.rbegin();
    if (last_offset + last_bytes == size_) {
      remove_gap(last_offset, last_bytes);
      offset = last_offset;
    }
  }
  size_ = offset + bytes;
  return offset;
}

void Arena::release(int64_t offset, int64_t bytes) {
  if (bytes == 0) return;
  int64_t end = offset + round_up(bytes, kAlignment);
  if (const auto after = gaps_.find(end); after != gaps_.end()) {
    end += after->second;
    remove_gap(after->first, after->second);
  }
  if (auto before = gaps_.lower_bound(offset); before != gaps_.begin()) {
    --before;
    if (before->first + before->second == offset) {
      offset = before->first;
      remove_gap(before->first, before->second);
    }
  }
  add_gap(offset, end - offset);
}

void Arena::add_gap(int64_t offset, int64_t bytes) {
  gaps_.emplace(offset, bytes);
  gaps_by_size_.emplace(bytes, offset);
}

void Arena::remove_gap(int64_t offset, int64_t bytes) {
  gaps_.erase(offset);
  gaps_by_size_.erase({bytes, offset});
}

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
