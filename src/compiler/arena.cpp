#include "compiler/arena.h"

#include "compiler/memory.h"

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

}  // namespace fusemm::compiler
