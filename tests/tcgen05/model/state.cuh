// All that the model remembers. Plain C++, so that the host knows its size. Zeros are an idle GPU.
#pragma once

#include "tests/tcgen05/model/decode.cuh"

namespace fusemm::device::tcgen05::model {

inline constexpr unsigned kWarps = 4;
inline constexpr unsigned kUnit = 32;  ///< Columns are allocated in units of so many.

// The model's own limits.
inline constexpr unsigned kMaxSms = 256, kMaxBlocksOfSm = 16, kMaxOperations = 256, kMaxLoads = 32, kMaxBarriers = 8;

/// Some columns of some groups of 16 lanes. Warp w has the groups of bits 2w and 2w + 1.
struct Region {
  unsigned groups, column, columns;
};

/// Cells of one warp's quarter: a bit for each column of its two groups.
struct CellSet {
  unsigned words[2][kColumns / 32];
};

struct Accesses {
  CellSet loads, stores;
};

/// A product, or a commit, which has no cells. They are numbered from 1 in the order of their issue.
struct Operation {
  Region d_cells, a_cells;  ///< An A in shared memory has none.
  unsigned d, instruction;
  unsigned long long a, b;
  bool accumulates;
};

/// A barrier that commits arrive at.
struct Signal {
  void* barrier;
  unsigned issued, arrived;  ///< The last commit that was, and the last that has.
  unsigned safe_from;        ///< The epoch that the waits for `arrived` all come before.
  unsigned waiters;          ///< A bit for each warp that has waited for it in the epoch before that.
};

struct Load {
  Transfer transfer;
  unsigned* words[32];
};

/// An epoch is the time between two calls of sync_block. What other warps read of an epoch is kept by its parity: a
/// warp that reaches sync_block early must not yet seem to have passed it.
struct Warp {
  unsigned epoch;
  unsigned known;  ///< The operations up to this one happen before whatever the warp does next.
  unsigned known_at_end[2];
  Accesses unwaited;
  Accesses unsynced[2];  ///< Those that have been unwaited at any time of the epoch.
  unsigned load_count;
  unsigned arrivals;  ///< Of threads that came to a call without the rest of the warp.
};

struct Quarter {
  unsigned computed;  ///< The last operation whose results are in its cells.
  bool is_busy;
};

/// What starts at zero in each block.
struct Books {
  Warp warps[kWarps];
  Quarter quarters[kWarps];
  Signal signals[kMaxBarriers];
  unsigned issued, issuer;
  unsigned units;                          ///< A bit for each that is allocated.
  unsigned allocations[kColumns / kUnit];  ///< The columns of the one that starts at each unit.
  unsigned last_allocation, allocating_warp;
  bool has_stopped_allocating;
  unsigned finished_threads;
};

struct Block {
  unsigned is_taken;
  Books books;
  Operation operations[kMaxOperations];  ///< A ring.
  Load loads[kWarps][kMaxLoads];
};

struct Sm {
  unsigned cells[kColumns][kLanes];
  unsigned staged[kColumns][kLanes];  ///< The words of stores that have not been waited for.
  unsigned units;                     ///< Those of all its blocks.
  Block blocks[kMaxBlocksOfSm];
};

struct Memory {
  Sm sms[kMaxSms];
  unsigned has_trapped;
};

inline constexpr unsigned long long kMemoryBytes = sizeof(Memory);

}  // namespace fusemm::device::tcgen05::model
