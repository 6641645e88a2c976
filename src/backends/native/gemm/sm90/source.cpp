#include "backends/native/codegen/wgmma.h"
#include "backends/native/gemm/common/weight_tile.h"
#include "backends/native/gemm/sm90/family.h"
#include "support/text.h"

namespace fusemm::native::sm90 {
namespace {

/// The operands in wgmma's order. `a` is null for narrow weights, which come from registers.
struct MmaOperands {
  const Dense* a;
  const Dense* b;
};

MmaOperands mma_operands(const Problem& problem, const Variant& variant) {
  return variant.transposed ? MmaOperands{problem.dense(), &problem.tokens}
                            : MmaOperands{&problem.tokens, problem.dense()};
}

std::string mma(std::string_view name, const Problem& problem, const MmaOperands& operands, int wgmma_n) {
  const DType b = operands.b->data.dtype;
  const DType decoded = ir::is_fp8(b) ? DType::E4M3 : b;
  return wgmma_struct(name, {.n = wgmma_n,
                             .a = operands.a != nullptr ? operands.a->data.dtype : decoded,
                             .b = b,
                             .accumulator = problem.accumulator,
                             .a_in_registers = operands.a == nullptr,
                             .a_is_mn_major = operands.a != nullptr && operands.a->mn_major,
                             .b_is_mn_major = operands.b->mn_major});
}

/// `Mma` is the widest instruction, and `with_mma` passes on that of a launch's width.
std::string mmas(const Problem& problem, const Variant& variant, const Layout& layout) {
  const MmaOperands operands = mma_operands(problem, variant);
  std::string structs = mma("Mma", problem, operands, layout.wgmma_n), cases;
  for (int n = variant.least_n; n < variant.most_n; n += elastic_step(problem)) {
    structs += mma(format("Mma{}", n), problem, operands, n);
    cases += format("  if (width == {0}) return use(Mma{0}());\n", n);
  }
  return format("{}static DEVICE void with_mma(int width, auto use) {{\n{}  use(Mma());\n}}\n", structs, cases);
}

std::string dense_loader(const Problem& problem, const Dense& operand, std::string_view rows) {
  const bool has_tokens = &operand == &problem.tokens;
  const std::string loader = format("DenseLoader<{}, kTileK, {}, {}, {}>", rows, bits_of(operand.data.dtype) / 8,
                                    operand.mn_major, has_tokens ? 1 : problem.part_count());
  return has_tokens && problem.gathers() ? format("GatheredLoader<{}>", loader) : loader;
}

std::string code_layout(const Problem& problem, const Layout& layout) {
  const NarrowWeights& weights = *problem.narrow();
  constexpr std::string_view kTile = "kMmaM / kRepeatsM, kTileK";
  if (weights.is_packed) return format("FragmentOrder<{}, {}>", kTile, problem.weight_bits());
  if (layout.reorders_tokens) return format("KMajorByWords<{}, {}>", kTile, weights.is_high_first);
  return format("KMajor<{}, {}, {}, {}>", kTile, problem.weight_bits(), 8 * problem.token_bytes(),
                weights.is_high_first);
}

std::string mixed_input_loader(const Problem& problem, const Layout& layout) {
  return weights_source(problem, code_layout(problem, layout)) +
         "using A = MixedInputLoader<kMmaM / kRepeatsM, kTileK, Weights, kRepeatsM>;\n";
}

std::string staging(const Problem& problem, const Variant& variant, const Layout& layout) {
  std::string sizes, addresses;
  for (std::size_t n = 0; n < problem.staged.size(); ++n) {
    sizes += format("n == {} ? {} : ", n, bits_of(problem.staged[n].dtype) / 8);
    if (problem.expert_rows) addresses += format("  if (n == {}) return {};\n", n, problem.staged_addresses[n]);
  }
  return format(
      "static constexpr int kSubtile = {}, kStagingBuffers = {}, kStaged = {};\n"
      "static DEVICE constexpr int staged_element_bytes(int n) {{ return {}1; }}\n"
      "static DEVICE char* staged_address(const Arguments& p, int n, int batch, int row, int column) {{\n"
      "{}  return nullptr;\n}}\n",
      layout.subtile, variant.is_elastic() ? kElasticBuffers : layout.staging_buffers, problem.staged.size(), sizes,
      addresses);
}

std::string scale_source(std::string_view operand, const BlockScales& scales, int granularity,
                         bool is_gathered = false) {
  return format(
      "struct {}Scales {{\n"
      "  using Type = {};\n"
      "  static constexpr int kGranularity = {};\n"
      "  static constexpr bool kPresent = {}, kRowsAdjacent = {}, kImmutable = {};\n"
      "  static DEVICE const char* address(const Arguments& p, int part, int batch, int row, int column) {{\n"
      "{}    return {};\n  }}\n}};\n",
      operand, format_name(scales.factor.dtype), granularity, !scales.address.empty(), scales.rows_adjacent,
      scales.immutable && !is_gathered, is_gathered ? "    row = token(p, least(row, p.rows - 1));\n" : "",
      scales.address.empty() ? "nullptr" : scales.address);
}

std::string scales(const Problem& problem, const Variant& variant, const Layout& layout) {
  if (!problem.has_block_scales()) return "using Scales = NoBlockScales;\n";
  return scale_source(variant.transposed ? "B" : "A", problem.token_scales, layout.token_granularity,
                      problem.gathers()) +
         scale_source(variant.transposed ? "A" : "B", problem.weight_scales, layout.weight_granularity) +
         format("static constexpr int kBufferAtoms = {};\nusing Scales = BlockScales<Config>;\n", layout.buffer_atoms);
}

std::string scheduler(const Problem& problem, const Variant& variant) {
  const std::string_view grouped = variant.kind == Kind::Tiled ? "Grouped" : "Strip";
  const Scheduling how{.scheduler = problem.expert_rows    ? grouped
                                    : variant.has_stream_k ? "StreamK"
                                                           : "Dense",
                       .is_elastic = variant.is_elastic(),
                       .goes_down_b = variant.transposed && !goes_down_weights(problem),
                       .unit_steps = problem.batch_invariant ? kInvariantUnitK / variant.tile_k : 1};
  return format("static constexpr bool kStreamK = {};\n", variant.has_stream_k) +
         scheduler_source(problem.expert_rows, how);
}

std::string configuration(const Problem& problem, const Variant& variant, const Layout& layout) {
  std::string text = format(
      "static constexpr int kConsumers = {}, kRepeatsM = {}, kMmaM = {}, kMmaN = {}, kWgmmaN = {}, kTileK = {};\n"
      "static constexpr int kProducerRegisters = {}, kConsumerRegisters = {};\n"
      "static constexpr int kHeaderBytes = {}, kStageBytes = {}, kLeastStageBytes = {};\n"
      "static constexpr bool kTransposed = {}, kPromoted = {}, kSplitsK = {};\n",
      variant.consumers, variant.repeats_m, variant.mma_m(), variant.mma_n, layout.wgmma_n, variant.tile_k,
      layout.producer_registers, layout.consumer_registers, layout.header_bytes, stage_bytes(problem, variant),
      stage_bytes(problem, variant.is_elastic() ? variant.with_n(variant.least_n) : variant), variant.transposed,
      layout.promoted, variant.kind == Kind::Streamed);
  text +=
      format("static constexpr int kProducerWarps = {}, kVectorThreads = {};\nstatic constexpr bool kCombines = {};\n",
             layout.producer_warps, 32 * (4 - layout.producer_warps), problem.combine.has_value());
  if (problem.narrow() != nullptr) text += format("static constexpr int kMmasInFlight = {};\n", layout.mmas_in_flight);
  if (variant.kind == Kind::Tiled) text += staging(problem, variant, layout);
  text += scales(problem, variant, layout) + scheduler(problem, variant);
  if (problem.gathers()) text += format("struct Tokens {{\n{}}};\n", indent(problem.gathered_tokens));
  const MmaOperands operands = mma_operands(problem, variant);
  text += operands.a != nullptr ? format("using A = {};\n", dense_loader(problem, *operands.a, "kMmaM"))
                                : mixed_input_loader(problem, layout);
  text += format("using B = {};\nusing Accumulator = {};\n", dense_loader(problem, *operands.b, "kMmaN"),
                 register_type(problem.accumulator));
  return format("struct Config {{\n{}}};\n", indent(text + mmas(problem, variant, layout)));
}

Extras extras_of(const Problem& problem, const Variant& variant) {
  if (variant.kind == Kind::Tiled)
    return {"", ",\n    const __grid_constant__ ResultMaps<Config> results", ", results"};
  Extras extras;
  if (problem.prologue) {
    extras.add_guest("prologue", problem.prologue->for_warpgroups(variant.consumers), "kernels/gemm/sm90/prologue.cuh",
                     "PrologueRunner<prologue::Map>(prologue_arguments, schedule, "
                     "shared_memory() + Config::kHeaderBytes)");
  } else {
    extras.arguments += ", NoPrologue()";
  }
  if (problem.combine) {
    extras.add_guest("combine", problem.combine->for_warpgroups(variant.consumers), "kernels/gemm/common/combine.cuh",
                     "CombineRunner<combine::Map>(combine_arguments)");
  } else {
    extras.arguments += ", NoCombine()";
  }
  return extras;
}

}  // namespace

plan::KernelSource generate(const Problem& problem, const Variant& variant, const Layout& layout) {
  const bool tiled = variant.kind == Kind::Tiled;
  const std::string name = tiled ? "tiled" : "streamed";
  const Extras extras = extras_of(problem, variant);
  const std::string kernel = format(
      "{0}extern \"C\" __global__ void __launch_bounds__({1}, {2}) fusemm_{3}(\n"
      "    const __grid_constant__ OperandMaps<Config> operands, const __grid_constant__ Schedule schedule,\n"
      "    const __grid_constant__ Arguments arguments{4}) {{\n"
      "  {3}<Config, Epilogue>(operands, schedule, arguments{5});\n"
      "}}\n",
      extras.definitions, variant.threads(), variant.blocks_per_sm, name, extras.parameters, extras.arguments);
  const BoundEpilogue& epilogue = tiled ? problem.staged_epilogue : problem.direct_epilogue;
  return {"fusemm_" + name, preamble(format("kernels/gemm/sm90/{}.cuh", name), problem.pdl) +
                                source_with_epilogue(epilogue.arguments, epilogue.code,
                                                     configuration(problem, variant.widest(), layout) + "\n" + kernel)};
}

}  // namespace fusemm::native::sm90
