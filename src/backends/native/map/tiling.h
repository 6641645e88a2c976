#pragma once

#include <string>

#include "backends/native/codegen/emitter.h"

namespace fusemm::native {

/// How one axis of a tile is dealt out to a block's threads (Spread in kernels/map/kernel.cuh).
struct Spread {
  int run = 1;    ///< Adjacent points of one thread. It divides the extent.
  int runs = 1;   ///< For each thread.
  int lanes = 1;  ///< Of one warp.
  int warps = 1;
  int block = 1;  ///< Of the block reductions. It is a multiple of the run, and the lanes of a warp hold it.

  int points() const { return run * runs; }
  int threads() const { return lanes * warps; }
  int tile() const { return points() * threads(); }
};

/// The shape of a map kernel's blocks. Neighbouring lanes, and neighbouring warps, differ in their columns first.
struct MapTiling {
  enum class Reach : std::uint8_t {
    Tile,      ///< The tiles of a row go to different blocks.
    WholeRow,  ///< A tile holds whole rows, which stay in registers.
    Sweep,     ///< A block walks along its rows, once for each phase of reductions.
  };

  Spread rows, columns;
  Reach reach = Reach::Tile;
  int least_blocks = 0;  ///< On one SM, which sets the budget of registers. 0 leaves it to ptxas.

  const Spread& along(plan::Axis axis) const { return axis == plan::Row ? rows : columns; }
  int threads() const { return rows.threads() * columns.threads(); }
  std::string name() const;
};

bool is_row_reduction(const plan::Value& value);

/// Chooses from the columns and the accesses, so that one kernel serves every row count.
MapTiling choose_tiling(const Emitter& emitter);

/// The same for a part of another kernel, which has few rows and a given number of threads. Unless `strip` is 0, a
/// tile's columns divide it. Throws if the map does not suit that.
MapTiling choose_tiling(const Emitter& emitter, int threads, int strip);

}  // namespace fusemm::native
