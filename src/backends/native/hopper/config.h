#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "backends/native/hopper/problem.h"

namespace fusemm::native::hopper {

enum class Kind : std::uint8_t { Tiled, Streamed };

/// The choices that are compiled into a kernel. Left and right are wgmma's operands (kernels/hopper/schedule.cuh).
struct Variant {
  Kind kind = Kind::Tiled;
  int consumers = 2;  ///< Warpgroups that multiply.
  int blocks = 1;     ///< Blocks of 64 left rows for each.
  int right = 256;
  int depth = 128;    ///< Elements of K in a stage.
  int residents = 1;  ///< Blocks that fit on an SM together.

  int left() const { return 64 * blocks * consumers; }
  int threads() const { return 128 * (consumers + 1); }
  bool operator==(const Variant&) const = default;
};

/// A variant with the choices that are made at launch.
struct Config : Variant {
  int cluster_left = 1, cluster_right = 1, split = 1;
  int band = 16;  ///< In left tiles (kernels/hopper/schedule.cuh).

  int cluster_size() const { return cluster_left * cluster_right * split; }
};

/// What follows from a Config for one problem.
struct Layout {
  bool transposed = false;  ///< The weights are on the left.
  bool promoted = false;    ///< Partial sums are added to f32 ones outside the tensor cores.
  int chunk = 0;            ///< The right rows of one instruction.
  int mmas_in_flight = 0;   ///< How many instructions of 4-bit weights are decoded and issued together.
  int producer_registers = 0, consumer_registers = 0;  ///< 0 where both keep what they start with.
  int slice = 0, staging_buffers = 0;                  ///< Of `tiled` (kernels/hopper/staging.cuh).
  int header_bytes = 0, stage_bytes = 0, stages = 0, exchange_offset = 0, shared_bytes = 0;
  int weight_bytes = 0;  ///< Of one stage.
  int prefetch_steps = 0, handover_steps = 0;
  int64_t left_rows = 0, right_rows = 0;
  int64_t left_count = 0, right_count = 0, steps = 0;  ///< Clusters each way, and stages along K.
  int64_t jobs = 0;                                    ///< Clusters of tiles in all.
};

/// Nothing if the kernel cannot be built so, or would run out of registers or shared memory.
std::optional<Layout> lay_out(const Problem& problem, const Config& config);

/// Whether the weights are on the left. Only that side can come from registers, and only the right can be narrow.
bool is_transposed(const Problem& problem, const Variant& variant);

/// The groups that one stage spans.
int groups_per_stage(const GroupValues& values, const Variant& variant);

/// Such as "tiled 128x256x128 warpgroups=2 cluster=2x1 swizzle=8", with the tile and the cluster as M x N.
std::string name_of(const Config& config, const Layout& layout);

}  // namespace fusemm::native::hopper
