#pragma once

#include <optional>
#include <span>
#include <vector>

#include "plan/backend.h"

namespace fusemm::native::portable {

inline constexpr int kThreads = 256;

/// How the operands are held in shared memory and multiplied.
struct Arithmetic {
  DType stored = DType::F32;
  bool tensor_cores = false;  ///< On them, F32 means tf32.

  int bytes() const { return bits_of(stored) / 8; }
  int accumulator_bytes() const { return stored == DType::F64 ? 8 : 4; }
  /// The K that a warp multiplies at once.
  int slice_k() const { return (tensor_cores ? 32 : 16) / bytes(); }
};

/// A block's tile, and how its eight warps divide it.
struct TileShape {
  int rows = 0, columns = 0;
  int row_warps = 1, column_warps = 1, k_warps = 1;
  int slices = 1;         ///< The most that a warp multiplies in one step.
  double efficiency = 1;  ///< Its rate, as a share of the largest tile's.
};

/// How one array of an operand is read along a run (kernels/gemm/portable/source.cuh).
struct SourceConfig {
  std::optional<DType> dtype;  ///< None if the operand has no such array.
  int repeat = 1;
  int vector = 1;
  bool realigned = false;
};

struct OperandConfig {
  bool transposed = false;  ///< Whether runs lie along the rows.
  int width = 1;            ///< The points of a run.
  int runs = 1;             ///< For each thread and step.
  SourceConfig data, scale, zero, offset;
  double constant_zero = 0;
  std::optional<DType> table;

  /// The loads and the registers that a run takes.
  int loads() const;
  int registers() const;
};

/// All that specializes the kernel but its epilogue.
struct Config {
  Arithmetic arithmetic;
  TileShape tile;
  int tile_k = 0;  ///< Of a step.
  int parts = 1;   ///< A step that does not fit in registers passes through them in halves.
  int sets = 1;    ///< How many steps are in flight, where several fit.
  OperandConfig a, b;

  /// Shared memory, but for the epilogue's.
  int64_t stage_bytes() const;
};

/// One for each tile shape whose registers a thread can hold. There is always at least one.
std::vector<Config> configurations(const plan::Matmul& matmul, const plan::Request& request);

/// As kernels/gemm/portable/kernel.cuh declares it. Where batches share the rows, its row tiles are those of them all,
/// at the most.
struct Schedule {
  int64_t k = 0;
  int batches = 0, row_tiles = 0, column_tiles = 0;
  int first_inner_step = 0, inner_steps = 0, edge_steps = 0;
};

Schedule schedule_of(const Config& config, const plan::Matmul& matmul, std::span<const plan::Buffer> buffers);

}  // namespace fusemm::native::portable
