#pragma once

#include <span>
#include <vector>

#include "compiler/memory.h"
#include "compiler/static_layout.h"

namespace fusemm::compiler {

/// The memory of one weight.
struct PackedBlock {
  std::shared_ptr<const WeightSpec> spec;  ///< Of the program that packed or adopted it. Null for no memory.
  std::byte* data = nullptr;
  Memory owned;  ///< Keeps what `pack` allocated for this block and those after it.
};

/// The addresses of one run.
struct Addresses {
  std::span<const void* const> inputs;
  std::span<void* const> outputs;
  std::byte* workspace = nullptr;
  std::span<const PackedBlock> packed;  ///< By weight. It may be empty if none has any bytes.
  std::byte* literals = nullptr;
  void* state = nullptr;
  void* stream = nullptr;
  int64_t tokens = 0;  ///< 0 means all.
};

/// Loaded calls, in order, each knowing where its buffers lie.
class Schedule {
 public:
  Schedule() = default;
  /// `launchers` has one for each job. `rows_per_token` is as in Tokens, or empty if every call runs whole.
  Schedule(const Lowering& lowering, std::span<const Call> calls, std::span<const plan::Launcher> launchers,
           const StaticLayout& layout, std::span<const int64_t> rows_per_token = {});

  int64_t workspace_bytes() const { return workspace_bytes_; }
  int64_t state_bytes() const { return state_bytes_; }

  void enqueue(const Addresses& addresses) const;

 private:
  struct Location {
    plan::Buffer::Role role;
    int64_t position;  // Which parameter or result; for the other roles, an offset.
    int weight;        // Whose memory a packed buffer lies in.

    void* in(const Addresses& addresses) const;
  };
  struct Launch {
    int job;
    std::vector<Location> buffers;
    int64_t scratch;
    int64_t rows_per_token = 0;
  };

  std::vector<plan::Launcher> launchers_;  // By job; empty for those that no launch calls.
  std::vector<Launch> launches_;
  std::size_t most_buffers_ = 0;
  int64_t workspace_bytes_ = 0;
  int64_t state_bytes_ = 0;
};

}  // namespace fusemm::compiler
