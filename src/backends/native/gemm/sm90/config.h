#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>

#include "backends/native/gemm/common/stream_k.h"
#include "backends/native/gemm/sm90/problem.h"
#include "kernels/gemm/sm90/schedule.cuh"

namespace fusemm::native::sm90 {

/// In batch-invariant mode, parts of K start at multiples of this, which every `tile_k` divides.
inline constexpr int kInvariantUnitK = 512;

inline constexpr int kElasticBuffers = 2;  ///< The fewest staging buffers of an elastic kernel.

enum class Kind : std::uint8_t { Tiled, Streamed };

/// The choices that are compiled into a kernel. A, B, M and N are wgmma's (kernels/gemm/sm90/schedule.cuh).
struct Variant {
  Kind kind = Kind::Tiled;
  int consumers = 2;  ///< Warpgroups that multiply.
  int repeats_m = 1;  ///< The wgmmas along M, of 64 rows, for each.
  int mma_n = 256;
  int tile_k = 128;       ///< Elements of K in a stage.
  int blocks_per_sm = 1;  ///< Blocks that fit on an SM together.
  /// The weights are A. Only A can come from registers, and only B can be narrow.
  bool transposed = false;
  /// Stream-K lengthens a block's start, so only some of the `tiled` kernels have it.
  bool has_stream_k = false;
  /// Unless 0, the kernel is *elastic*: it has a main loop for every `mma_n` in this range, and the launch picks one.
  int least_n = 0, most_n = 0;

  bool is_elastic() const { return most_n != 0; }
  bool has_width(int n) const { return least_n <= n && n <= most_n; }
  Variant with_n(int n) const {
    Variant other = *this;
    other.mma_n = n;
    return other;
  }
  /// As it is compiled.
  Variant widest() const { return with_n(is_elastic() ? most_n : mma_n); }

  int mma_m() const { return 64 * repeats_m * consumers; }
  int tokens() const { return transposed ? mma_n : mma_m(); }
  int weight_rows() const { return transposed ? mma_m() : mma_n; }
  int partial_sum_bytes() const { return 4 * mma_m() * mma_n; }
  int threads() const { return 128 * (consumers + 1); }

  /// Whether they are one kernel.
  bool operator==(const Variant& other) const { return widest().fields() == other.widest().fields(); }

 private:
  std::tuple<Kind, int, int, int, int, int, bool, bool, int> fields() const {
    return {kind, consumers, repeats_m, mma_n, tile_k, blocks_per_sm, transposed, has_stream_k, least_n};
  }
};

/// A variant with the choices that are made at launch.
struct Config : Variant {
  int cluster_m = 1, cluster_n = 1, split = 1;
  int raster_group = 16;  ///< The `swizzle` option: in tiles of the side that the groups go down.
  bool stream_k = false;  ///< Whether the launch uses it.
  int most_stages = device::kMostStages;

  int token_multicast() const { return transposed ? cluster_m : cluster_n; }
  int weight_multicast() const { return transposed ? cluster_n : cluster_m; }
  int cluster_size() const { return cluster_m * cluster_n * split; }
};

/// What follows from a Config for one problem.
struct Layout {
  int columns = 0;               ///< Of the result, in one tile.
  bool promoted = false;         ///< Partial sums are added to f32 ones outside the tensor cores.
  bool reorders_tokens = false;  ///< To suit nibbles that are not packed (kernels/gemm/sm90/code_layouts.cuh).
  int wgmma_n = 0;               ///< The rows of B of one instruction.
  int mmas_in_flight = 0;        ///< How many instructions of narrow weights are decoded and issued together.
  /// Of the warpgroup that does not multiply. Its other warps bring in scales and the epilogue's vectors.
  int producer_warps = 1;
  int producer_registers = 0, consumer_registers = 0;  ///< 0 where both keep what they start with.
  int subtile = 0, staging_buffers = 0;                ///< Of `tiled` (kernels/gemm/sm90/staging.cuh).
  int header_bytes = 0, stage_bytes = 0, stages = 0, reduction_offset = 0, shared_bytes = 0;
  int weight_bytes = 0;  ///< Of one stage.
  int pdl_trigger_steps = 0, prefetch_steps = 0;
  int token_granularity = 0, weight_granularity = 0,
      buffer_atoms = 0;                             ///< Of block scales (kernels/gemm/sm90/block_scales.cuh).
  int64_t token_clusters = 0, weight_clusters = 0;  ///< That span one batch.
  int64_t k_steps = 0;                              ///< Stages along K.
  LastWave last_wave;                               ///< With stream-K.
};

/// Whether raster groups go down the weights. Neighbours should share the larger operand, for which L2 then sees one
/// request.
bool goes_down_weights(const Problem& problem);

/// wgmma's widths for integers are coarser.
inline int elastic_step(const Problem& problem) {
  return device::kElasticStep * (problem.accumulator == DType::S32 ? 2 : 1);
}

int stage_bytes(const Problem& problem, const Variant& variant);

/// Nothing if the kernel cannot be built so, or would run out of registers or shared memory.
std::optional<Layout> lay_out(const Problem& problem, const Config& config);

/// Such as "tiled 128x256x128 warpgroups=2 transpose=off cluster=2x1 swizzle=8 stages=4". Tile and cluster are M x N.
std::string name_of(const Config& config, const Layout& layout);

}  // namespace fusemm::native::sm90
