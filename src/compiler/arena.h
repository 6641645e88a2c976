#pragma once

#include <map>
#include <set>
#include <utility>

#include "support/integers.h"

namespace fusemm::compiler {

/// Hands out aligned offsets into one block of memory, reusing those that were released. It only does the arithmetic.
class Arena {
 public:
  int64_t allocate(int64_t bytes);
  void release(int64_t offset, int64_t bytes);

  /// How large the block must be.
  int64_t size() const { return size_; }

 private:
  void add_gap(int64_t offset, int64_t bytes);
  void remove_gap(int64_t offset, int64_t bytes);

  int64_t size_ = 0;
  std::map<int64_t, int64_t> gaps_;                     // Offset to bytes. No two touch.
  std::set<std::pair<int64_t, int64_t>> gaps_by_size_;  // Bytes, then offset.
};

}  // namespace fusemm::compiler
