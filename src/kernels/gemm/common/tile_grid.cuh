// What the host tells a tile scheduler. Plain C++: the host includes this too.
#pragma once

#include "kernels/common/divisor.cuh"

namespace fusemm::device {

/// The order of tiles. They go down a raster group before they move across, which keeps their operands in L2.
/// Each batch has `whole_groups` of height `group`, and perhaps a lower one.
struct Raster {
  unsigned tiles, whole_groups;
  Divisor tiles_per_batch, tiles_per_group, group, last_group;
};

/// Stream-K, for a last wave that has fewer tiles than there are clusters. Each of its tiles has an *owner*, which does
/// all of K but a tail. The tails are laid end to end, and cut into equal shares for the *helpers*. Owners so stay in
/// step along K, as whole tiles do, and find their common operands in L2.
///
/// The helpers are the first clusters, and wait for no other. Blocks start in order, so an owner never waits for one
/// that has no place to run.
struct StreamK {
  unsigned whole_tiles;
  int shared_tiles, helpers;
  Divisor tail, share;  ///< In stages.
};

/// A cluster is the blocks that take a place in the raster together, be it the hardware's or a column of the grid. It
/// has `split` parts of K, and for each `cluster_m` by `cluster_n` tiles, whose common operands may be multicast.
struct TileGrid {
  int k_steps;       ///< The stages along all of K.
  int scale_blocks;  ///< All of K in blocks of 128, as FP8's scales have them.
  int tokens;
  Divisor split, multicast_blocks, cluster_m;
  int cluster_n;
  Raster raster;
  /// The tokens that a cluster takes, the clusters that span the weights, and those of the launch.
  Divisor cluster_tokens, strips, clusters;
  int tile_tokens;  ///< For an elastic kernel.
  StreamK stream_k;
};

/// The fewest that do the tiles in as many rounds as all `clusters` would. Full rounds keep the memory evenly busy, and
/// idle SMs leave their power to the others.
constexpr unsigned fewest_clusters(unsigned tiles, unsigned clusters) {
  return tiles == 0 ? 1 : (tiles - 1) / ((tiles - 1) / clusters + 1) + 1;
}

#ifndef __CUDACC__
/// For batches of `down` by `across` tiles, in groups of `group` from 1 to `down`.
constexpr Raster raster_of(long long tiles, long long down, long long across, long long group) {
  return {static_cast<unsigned>(tiles),
          static_cast<unsigned>(down / group),
          divisor(down * across),
          divisor(group * across),
          divisor(group),
          divisor(down % group == 0 ? 1 : down % group)};
}
#endif

}  // namespace fusemm::device
