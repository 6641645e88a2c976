#include "backends/native/gemm/common/weight_tile.h"
#include "backends/native/gemm/sm80/family.h"
#include "support/text.h"

namespace fusemm::native::sm80 {
namespace {

std::string code_layout(const Problem& problem, const Layout& layout) {
  const NarrowWeights* weights = problem.narrow();
  const std::string tile = format("{}, kTileK, {}", layout.columns, problem.weight_bits());
  if (weights == nullptr) return format("SwizzledLines<{}, /*Alike=*/2>", tile);
  if (weights->is_packed) return format("FragmentOrder<{}>", tile);
  return format("KMajor<{}, {}, {}>", tile, 8 * problem.token_bytes(), weights->is_high_first);
}

/// The type in which the tensor cores get the weights.
DType operand_type(const Problem& problem) {
  if (problem.dense() != nullptr) return problem.dense()->data.dtype;
  return ir::is_fp8(problem.tokens.data.dtype) ? DType::E4M3 : problem.tokens.data.dtype;
}

/// Whether the weights have something to wait for, and may be read before it.
bool loads_early(const Problem& problem) {
  const auto is_immutable = [](const Weights& part) {
    return std::visit([](auto& each) { return each.immutable; }, part);
  };
  const bool waits = problem.prologue || (problem.pdl.is_on && problem.target.has_pdl());
  return waits && !problem.expert_rows && std::ranges::all_of(problem.parts, is_immutable);
}

std::string configuration(const Problem& problem, const Variant& variant, const Layout& layout) {
  std::string text = format(
      "static constexpr int kMmaM = {}, kMmaN = {}, kTileK = {}, kRepeatsM = {}, kBatchMmas = {};\n"
      "static constexpr int kWeightWarps = {}, kTokenWarps = {}, kTeams = {};\n"
      "static constexpr int kHeaderBytes = {}, kStageBytes = {}, kStages = {};\n"
      "static constexpr bool kTransposed = true, kPromoted = {}, kSplitsK = {}, kCombines = {}, kLoadsEarly = {};\n"
      "static constexpr bool kWidensFp8 = {};\n",
      variant.weight_rows, variant.tokens, variant.tile_k, variant.fragments(), layout.batch_mmas, variant.weight_warps,
      variant.token_warps, variant.teams, layout.header_bytes, layout.stage_bytes, layout.stages, layout.promoted,
      !problem.expert_rows, problem.combine.has_value(), loads_early(problem), problem.widens_fp8());
  const std::string_view grouped = variant.tokens <= 32 || problem.combine ? "Strip" : "Grouped";
  text += scheduler_source(problem.expert_rows, {problem.expert_rows ? grouped : "Dense"});
  text += weights_source(problem, code_layout(problem, layout));
  text += supplied_values_source("TokenScale", problem.token_scales);
  text += format(
      "using A = WeightTile<{}, kTileK, Weights, {}>;\n"
      "using B = TokenTile<kMmaN, kTileK, Activation::kBits, TokenScale>;\n"
      "using Operand = {};\nusing Accumulator = {};\n"
      "template <int BatchK, class Pipeline>\nusing WeightReader = {}<Config, BatchK, Pipeline>;\n",
      layout.columns, problem.part_count(), format_name(operand_type(problem)), register_type(problem.accumulator),
      problem.narrow() != nullptr ? "StageDecoder" : "StageReader");
  return format("struct Config {{\n{}}};\n", indent(text));
}

Extras extras_of(const Problem& problem, int warpgroups) {
  Extras extras;
  if (problem.prologue) {
    extras.add_guest("prologue", problem.prologue->for_warpgroups(warpgroups), "kernels/gemm/common/prologue.cuh",
                     "PrologueWorker<prologue::Map>(prologue_arguments, schedule.prologue)");
  } else {
    extras.arguments += ", NoGuest()";
  }
  if (problem.combine) {
    extras.add_guest("combine", problem.combine->for_warpgroups(warpgroups), "kernels/gemm/common/combine.cuh",
                     "CombineRunner<combine::Map>(combine_arguments)");
  } else {
    extras.arguments += ", NoGuest()";
  }
  return extras;
}

}  // namespace

plan::KernelSource generate(const Problem& problem, const Variant& variant, const Layout& layout) {
  const Extras extras = extras_of(problem, variant.warps() / 4);
  const std::string kernel = format(
      "{}extern \"C\" __global__ void __launch_bounds__({}, {}) fusemm_mma(\n"
      "    const __grid_constant__ MmaSchedule schedule, const __grid_constant__ Arguments arguments{}) {{\n"
      "  mma_gemm<Config, Epilogue>(schedule, arguments{});\n"
      "}}\n",
      extras.definitions, variant.threads(), variant.blocks_per_sm, extras.parameters, extras.arguments);
  const BoundEpilogue& epilogue = problem.direct_epilogue;
  return {"fusemm_mma", preamble("kernels/gemm/sm80/kernel.cuh", problem.pdl) +
                            source_with_epilogue(epilogue.arguments, epilogue.code,
                                                 configuration(problem, variant, layout) + "\n" + kernel)};
}

}  // namespace fusemm::native::sm80
