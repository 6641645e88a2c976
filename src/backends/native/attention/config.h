#pragma once

#include <string>
#include <vector>

#include "plan/attention.h"
#include "plan/target.h"

namespace fusemm::native::attention {

/// One way to run the attention kernel (kernels/attention/kernel.cuh). All but `blocks` is compiled into it.
struct Config {
  bool keys_on_m = true;
  int m = 64;     ///< The M tile: 16 for each warp.
  int other = 8;  ///< The rows of a tile if keys are on M, else the keys of a step.
  int stages = 3;
  int blocks = 1;
  int cluster = 1;  ///< If more, each sequence has one cluster, whose blocks merge through shared memory.

  int rows() const { return keys_on_m ? other : m; }
  int keys() const { return keys_on_m ? m : other; }
  int warps() const { return m / 16; }
  int threads() const { return 32 * warps(); }
};

int64_t row_tiles(const plan::Attention& attention, const Config& config);
int64_t sequences(const plan::Attention& attention, const Config& config);
/// A key and its value.
int64_t key_bytes(const plan::Attention& attention);
/// The records of one tile of rows.
int64_t tile_bytes(const plan::Attention& attention, const Config& config);
/// The shared memory in which a block of a cluster gets the others' records.
int64_t inbox_bytes(const plan::Attention& attention, const Config& config);
int64_t shared_bytes(const plan::Attention& attention, const Config& config);
/// The blocks that can share an SM's registers. Eight warps get by on half only with the least tile of rows.
int blocks_per_sm_by_registers(const plan::Attention& attention, const Config& config);

/// All that fit the GPU.
std::vector<Config> configurations(const plan::Attention& attention, const plan::Target& target);

/// The lengths are on the device, so the caches are taken to be full.
double estimate_us(const plan::Attention& attention, const Config& config, const plan::Target& target);

/// Such as "attention keys=64 rows=8 stages=3 blocks=128". What is on M comes first, but for "cluster=8".
std::string name_of(const Config& config);

}  // namespace fusemm::native::attention
