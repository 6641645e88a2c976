#include "backends/native/attention/source.h"

#include "backends/native/codegen/wgmma.h"
#include "support/text.h"

namespace fusemm::native::attention {
namespace {

DType half_of(const Task& task) { return ir::is_fp8(task.keys.dtype) ? DType::F16 : task.keys.dtype; }

/// What kernels/attention calls a main loop.
struct LoopNames {
  std::string folder, type, orientation;
};

LoopNames names_of(const Config& config) {
  switch (config.loop) {
    case Loop::KeysOnM: return {"mma_sync", "MmaSyncLoop", format("KeysOnM<{}>", config.rows)};
    case Loop::QueriesOnM: return {"mma_sync", "MmaSyncLoop", "QueriesOnM"};
    case Loop::Wgmma: return {"wgmma", "WgmmaLoop", "QueriesOnM"};
    case Loop::Tcgen05: return {"tcgen05", "Tcgen05Loop", format("QueriesOnLanes<{}>", config.m)};
  }
  return {};
}

std::string types(const Task& task, const LoopNames& loop) {
  std::vector<std::string_view> factors;
  for (const plan::Access& factor : task.score_factors) factors.push_back(format_name(factor.dtype));
  return format(
             "using Mainloop = attention::{}<Config>;\nusing Epilogue = ::Epilogue;\nusing Orientation = "
             "attention::{};\n",
             loop.type, loop.orientation) +
         format(
             "using Query = {};\nusing Cache = {};\nusing Half = {};\nusing ScoreFactors = attention::Factors<{}>;\n",
             format_name(task.query.dtype), format_name(task.keys.dtype), format_name(half_of(task)), join(factors));
}

std::string constants(const Task& task, const Config& config) {
  const int64_t loop = loop_bytes(task, config);
  return format("static constexpr int kKeySize = {}, kValueSize = {}, kQueryRun = {};\n", task.qk_size, task.v_size,
                task.query_run) +
         format("static constexpr int kRows = {}, kKeys = {}, kStages = {}, kUnitKeys = {};\n", config.rows,
                config.keys, config.stages, config.unit_keys()) +
         format("static constexpr int kWarps = {}, kResidents = {}, kCluster = {};\n", config.warps(),
                residents(task, config), config.cluster) +
         format("static constexpr int kSharedBytes = {}, kLoopBytes = {}, kWarpBytes = {};\n",
                shared_bytes(task, config), loop, loop / config.warps()) +
         format("static constexpr bool kLatent = {}, kCapped = {}, kRing = {}, kHasStarts = {}, kPacked = {};\n",
                task.is_latent(), task.params.soft_cap != 0, task.params.is_ring, task.starts.has_value(),
                task.packed.has_value()) +
         format("static constexpr bool kInPieces = {};\n", task.batch_invariant);
}

/// What only some main loops need.
std::string loop_members(const Task& task, const Config& config) {
  if (!config.uses_tma()) return "";
  const std::string tiles =
      format("static constexpr int kBoxKeys = {}, kValueParts = {};\n", box_keys(task, config), config.value_parts);
  if (config.loop == Loop::Tcgen05)
    return tiles + format("static constexpr int kColumns = {};\n", columns(task, config));
  const DType half = half_of(task);
  const auto dimensions = static_cast<int>(task.v_size / config.value_parts);
  return tiles + wgmma_struct("ScoreMma", {config.keys, half, half}) +
         wgmma_struct("ValueMma",
                      {.n = dimensions, .a = half, .b = half, .a_in_registers = true, .b_is_mn_major = true});
}

}  // namespace

plan::KernelSource generate(const Task& task, const Config& config) {
  const LoopNames loop = names_of(config);
  const std::string members = types(task, loop) + constants(task, config) + loop_members(task, config);
  const std::string kernel = format(
      "struct Config {{\n{}}};\n\n"
      "extern \"C\" __global__ void __launch_bounds__(32 * Config::kWarps, Config::kResidents) fusemm_attention(\n"
      "    const __grid_constant__ attention::Problem problem, const __grid_constant__ Arguments arguments,\n"
      "    const __grid_constant__ Config::Mainloop::Maps maps) {{\n"
      "  attention::run<Config>(problem, arguments, maps);\n"
      "}}\n",
      indent(members));
  const std::string header = format("kernels/attention/{}/mainloop.cuh", loop.folder);
  return {"fusemm_attention", preamble(header, task.pdl) + source_with_epilogue(task.arguments, task.code, kernel)};
}

}  // namespace fusemm::native::attention
