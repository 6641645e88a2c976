#include "backends/native/gemm/sm90/source.h"

#include "support/text.h"

namespace fusemm::native::sm90 {
namespace {

/// The operands in wgmma's order. `left` is null for 4-bit weights, which come from registers.
struct Sides {
  const Dense* left;
  const Dense* right;
};

Sides sides_of(const Problem& problem, const Variant& variant) {
  return variant.transposed ? Sides{problem.dense(), &problem.tokens} : Sides{&problem.tokens, problem.dense()};
}

std::string instruction_types(const Sides& sides, DType accumulator) {
  const DType right = sides.right->data.dtype;
  const DType decoded = ir::is_fp8(right) ? DType::E4M3 : right;
  const DType left = sides.left != nullptr ? sides.left->data.dtype : decoded;
  return format("{}.{}.{}", format_name(accumulator), format_name(left), format_name(right));
}

/// The immediates that follow the predicate: the operands' signs, then which are transposed.
std::string instruction_flags(const Sides& sides) {
  const DType dtype = sides.right->data.dtype;
  if (dtype == DType::S8) return "";
  std::string flags = ", 1, 1";
  for (const Dense* side : {sides.left, sides.right}) {
    if (side != nullptr && ir::is_half(dtype)) flags += side->rows_inner ? ", 1" : ", 0";
  }
  return flags;
}

std::string mma(const Problem& problem, const Sides& sides, int chunk) {
  const int count = chunk / 2;
  std::vector<std::string> slots;
  std::vector<std::string> sums;
  for (int i = 0; i < count; ++i) {
    slots.push_back(format("%{}", i));
    sums.push_back(format("\"+{}\"(d[{}])", problem.accumulator == DType::S32 ? 'r' : 'f', i));
  }
  const bool from_registers = sides.left == nullptr;
  const int left = count + 2;
  return format(
      "struct Mma {{\n"
      "  static DEVICE void issue(Accumulator (&d)[{}], {}, uint64 right, bool accumulate) {{\n"
      "    asm volatile(\"{{ .reg .pred p; setp.ne.b32 p, %{}, 0; wgmma.mma_async.sync.aligned.m64n{}k{}.{} \"\n"
      "                 \"{{{}}}, {}, %{}, p{}; }}\"\n"
      "                 : {}\n"
      "                 : \"r\"(int{{accumulate}}), \"l\"(right), {});\n"
      "  }}\n"
      "}};\n",
      count, from_registers ? "const uint32 (&left)[4]" : "uint64 left", count, chunk, 32 / problem.token_bytes(),
      instruction_types(sides, problem.accumulator), join(slots),
      from_registers ? format("{{%{}, %{}, %{}, %{}}}", left, left + 1, left + 2, left + 3) : format("%{}", left),
      count + 1, instruction_flags(sides), join(sums),
      from_registers ? R"("r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]))" : R"("l"(left))");
}

std::string dense_feed(const Problem& problem, const Dense& operand, std::string_view rows) {
  return format("DenseFeed<{}, kDepth, {}, {}, {}>", rows, bits_of(operand.data.dtype) / 8, operand.rows_inner,
                &operand == &problem.tokens ? 1 : problem.part_count());
}

std::string decoder(const Int4& weights, DType activation) {
  const bool is_signed = weights.codes.dtype == DType::S4;
  if (ir::is_half(activation)) return format("HalfDecoder<{}, {}>", format_name(activation), is_signed);
  if (is_signed && !weights.zero && weights.constant_zero == 0) return "SymmetricFp8Decoder";
  return format("Fp8Decoder<{}>", is_signed);
}

std::string int4_feed(const Int4& weights, DType activation) {
  const auto values = [](const std::optional<GroupValues>& each) {
    return each ? format("GroupValues<{}, {}>", format_name(each->data.dtype), each->group) : "NoValues";
  };
  const std::string_view type = format_name(activation);
  return format(
      "struct Weights {{\n"
      "  using Scale = {};\n  using Zero = {};\n  using Offset = {};\n"
      "  static constexpr int kConstantZero = {}, kUnitsPerBatch = {};\n"
      "}};\n"
      "using Activation = {};\nusing Decoder = {};\nusing Left = Int4Feed<kLeft / kBlocks, kDepth, Weights, "
      "kBlocks>;\n",
      values(weights.scale), values(weights.zero), values(weights.offset), weights.constant_zero,
      weights.order.batch > 1 ? weights.order.depth_units() : 0, type, decoder(weights, activation));
}

std::string staging(const Problem& problem, const Layout& layout) {
  std::string sizes;
  for (std::size_t n = 0; n < problem.staged.size(); ++n) {
    sizes += format("n == {} ? {} : ", n, bits_of(problem.staged[n].dtype) / 8);
  }
  return format(
      "static constexpr int kSlice = {}, kStagingBuffers = {}, kStaged = {};\n"
      "static DEVICE constexpr int staged_element_bytes(int n) {{ return {}1; }}\n",
      layout.slice, layout.staging_buffers, problem.staged.size(), sizes);
}

std::string scale_source(std::string_view side, const BlockScales& scales, int granule) {
  return format(
      "struct {}Scales {{\n"
      "  using Type = {};\n"
      "  static constexpr int kGranule = {};\n"
      "  static constexpr bool kPresent = {}, kRowsAdjacent = {}, kImmutable = {};\n"
      "  static DEVICE const char* address(const Arguments& p, int part, int batch, int row, int column) {{\n"
      "    return {};\n  }}\n}};\n",
      side, format_name(scales.dtype), granule, !scales.address.empty(), scales.rows_adjacent, scales.immutable,
      scales.address.empty() ? "nullptr" : scales.address);
}

std::string scales(const Problem& problem, const Variant& variant, const Layout& layout) {
  if (!problem.has_block_scales()) return "using Scales = NoBlockScales;\n";
  return scale_source(variant.transposed ? "Right" : "Left", problem.token_scales, layout.token_granule) +
         scale_source(variant.transposed ? "Left" : "Right", problem.weight_scales, layout.weight_granule) +
         format("static constexpr int kPageSlabs = {};\nusing Scales = BlockScales<Config>;\n", layout.page_slabs);
}

std::string jobs(const Problem& problem) {
  const std::optional<Groups>& groups = problem.groups;
  const std::string sizes = format("static constexpr int kGroups = {};\nstatic constexpr bool kMasked = {};\n",
                                   groups ? problem.batch : 0, groups && groups->masked);
  if (!groups) return sizes + "using Jobs = EvenJobs<Config>;\n";
  std::string addresses;
  for (std::size_t n = 0; n < groups->staged_addresses.size(); ++n) {
    addresses += format("  if (n == {}) return {};\n", n, groups->staged_addresses[n]);
  }
  return format(
      "{}using Jobs = GroupedJobs<Config>;\n"
      "static DEVICE int count(const Arguments& p, int batch) {{ return {}; }}\n"
      "static DEVICE char* staged_address(const Arguments& p, int n, int batch, int row, int column) {{\n"
      "{}  return nullptr;\n}}\n",
      sizes, groups->count, addresses);
}

std::string configuration(const Problem& problem, const Variant& variant, const Layout& layout) {
  std::string text = format(
      "static constexpr int kConsumers = {}, kBlocks = {}, kLeft = {}, kRight = {}, kChunk = {}, kDepth = {};\n"
      "static constexpr int kProducerRegisters = {}, kConsumerRegisters = {};\n"
      "static constexpr int kHeaderBytes = {}, kStageBytes = {};\n"
      "static constexpr bool kTransposed = {}, kPromoted = {};\n",
      variant.consumers, variant.blocks, variant.left(), variant.right, layout.chunk, variant.depth,
      layout.producer_registers, layout.consumer_registers, layout.header_bytes, layout.stage_bytes, variant.transposed,
      layout.promoted);
  if (problem.int4() != nullptr) text += format("static constexpr int kMmasInFlight = {};\n", layout.mmas_in_flight);
  if (variant.kind == Kind::Tiled) text += staging(problem, layout);
  text += scales(problem, variant, layout) + jobs(problem);
  const Sides sides = sides_of(problem, variant);
  text += sides.left != nullptr ? format("using Left = {};\n", dense_feed(problem, *sides.left, "kLeft"))
                                : int4_feed(*problem.int4(), problem.tokens.data.dtype);
  text += format("using Right = {};\nusing Accumulator = {};\n", dense_feed(problem, *sides.right, "kRight"),
                 register_type(problem.accumulator));
  return format("struct Config {{\n{}}};\n", indent(text + mma(problem, sides, layout.chunk)));
}

}  // namespace

plan::KernelSource generate(const Problem& problem, const Variant& variant, const Layout& layout) {
  const bool tiled = variant.kind == Kind::Tiled;
  const std::string name = tiled ? "tiled" : "streamed";
  const std::string kernel = format(
      "extern \"C\" __global__ void __launch_bounds__({}, {}) fusemm_{}(\n"
      "    const __grid_constant__ OperandMaps<Config> operands,{}\n"
      "    const __grid_constant__ Schedule schedule, const __grid_constant__ Arguments arguments) {{\n"
      "  {}<Config, Epilogue>(operands, {}schedule, arguments);\n"
      "}}\n",
      variant.threads(), variant.residents, name, tiled ? " const __grid_constant__ ResultMaps<Config> results," : "",
      name, tiled ? "results, " : "");
  const BoundEpilogue& epilogue = tiled ? problem.staged_epilogue : problem.direct_epilogue;
  return {"fusemm_" + name, preamble(format("kernels/gemm/sm90/{}.cuh", name), problem.pdl) +
                                matmul_source(epilogue.arguments, epilogue.code,
                                              configuration(problem, variant, layout) + "\n" + kernel)};
}

}  // namespace fusemm::native::sm90
