#pragma once

#include <span>
#include <vector>

#include "compiler/lowering.h"
#include "compiler/memory.h"

namespace fusemm::compiler {

/// The buffers that outlast a run: the packed ones share one block of memory, and the literals another.
struct StaticLayout {
  explicit StaticLayout(const plan::Plan& plan);

  std::vector<int64_t> offsets;  ///< By the plan's BufferId.
  int64_t packed_bytes = 0;
  int64_t literal_bytes = 0;
};

/// The addresses of one run.
struct Addresses {
  std::span<const void* const> inputs;
  std::span<void* const> outputs;
  std::byte* workspace = nullptr;
  std::byte* packed = nullptr;
  std::byte* literals = nullptr;
  void* state = nullptr;
  void* stream = nullptr;
};

/// Loaded calls, in order, each knowing where its buffers lie.
class Schedule {
 public:
  Schedule() = default;
  /// `launchers` has one for each job.
  Schedule(const Lowering& lowering, std::span<const Call> calls, std::span<const plan::Launcher> launchers,
           const StaticLayout& layout);

  int64_t workspace_bytes() const { return workspace_bytes_; }
  int64_t state_bytes() const { return state_bytes_; }

  void enqueue(const Addresses& addresses) const;

 private:
  struct Location {
    plan::Buffer::Role role;
    int64_t position;  // Which parameter or result; for the other roles, an offset.

    void* in(const Addresses& addresses) const;
  };
  struct Launch {
    int job;
    std::vector<Location> buffers;
    int64_t scratch;
  };

  std::vector<plan::Launcher> launchers_;  // By job; empty for those that no launch calls.
  std::vector<Launch> launches_;
  std::size_t most_buffers_ = 0;
  int64_t workspace_bytes_ = 0;
  int64_t state_bytes_ = 0;
};

}  // namespace fusemm::compiler
