#pragma once

#include <string>
#include <string_view>

#include "backends/native/attention/task.h"

namespace fusemm::native::attention {

/// The main loops of kernels/attention, and for mma.sync what it has on M.
enum class Loop : std::uint8_t { KeysOnM, QueriesOnM, Wgmma, Tcgen05 };

/// What the names of the tcgen05 loop's kernels start with.
inline constexpr std::string_view kTcgen05Prefix = "attention tcgen05";

/// One way to run attention. All but `blocks` is compiled into the kernel.
struct Config {
  Loop loop = Loop::KeysOnM;
  int m = 64;  ///< The M tile.
  int rows = 8,
      keys = 64;        ///< Those of a tile and of a step. What is on M has `m`, but that rows may leave it unfilled.
  int value_parts = 1;  ///< One instruction sums at most 256 dimensions. With wgmma, each part has a warpgroup.
  int stages = 3;
  int cluster = 1;  ///< If more, each sequence has one cluster, whose blocks merge through shared memory.
  int blocks = 1;

  bool uses_tma() const { return loop == Loop::Wgmma || loop == Loop::Tcgen05; }
  int warps() const { return loop == Loop::Tcgen05 ? 4 : m / 16 * value_parts; }
  int threads() const { return 32 * warps(); }
  /// Keys are dealt out in units of this many.
  int unit_keys() const { return uses_tma() ? keys : 16; }
  bool operator==(const Config&) const = default;
};

int64_t row_tiles(const Task& task, const Config& config);
int64_t sequences(const Task& task, const Config& config);
/// The keys that one TMA copy takes.
int box_keys(const Task& task, const Config& config);

/// In batch-invariant mode a sequence is cut into pieces, by its own length alone (kernels/attention/pieces.cuh).
struct Pieces {
  int64_t least_units = 1;  ///< Of one, unless it is the whole sequence.
  int64_t most = 1;         ///< Of one sequence.
  int64_t room = 1;         ///< The most that all sequences have, with this cache.
};

Pieces pieces_of(const Task& task, const Config& config);

/// The records of one tile of rows.
int64_t tile_bytes(const Task& task, const Config& config);
/// The main loop's shared memory, which then holds its records.
int64_t loop_bytes(const Task& task, const Config& config);
int64_t shared_bytes(const Task& task, const Config& config);
/// Of tensor memory.
int columns(const Task& task, const Config& config);
/// The blocks that can share an SM.
int residents(const Task& task, const Config& config);
/// Whether a launch asks for more shared memory than it needs, so that no two of its blocks share an SM.
bool keeps_blocks_apart(const Task& task, const Config& config);

/// Such as "attention keys=64 rows=8 stages=3 blocks=128". What is on M comes first, after any "wgmma" or "tcgen05",
/// and "cluster=8".
std::string name_of(const Config& config);

}  // namespace fusemm::native::attention
