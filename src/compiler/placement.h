#pragma once

#include <map>
#include <set>
#include <span>
#include <vector>

#include "compiler/lowering.h"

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

/// Where the temporaries and the scratch of a list of calls lie in the workspace.
struct Placement {
  std::vector<int64_t> temporaries;  ///< By the plan's BufferId.
  std::vector<int64_t> scratch;      ///< By call.
  int64_t workspace_bytes = 0;
  int64_t state_bytes = 0;
};

/// A temporary holds its place from the first call that touches it to the last; scratch, for one call.
/// That is enough with PDL too, since a kernel waits for all before it until it touches either.
Placement place(const Lowering& lowering, std::span<const Call> calls);

}  // namespace fusemm::compiler
