#include "backends/native/gemm/common/weight_tile.h"

#include <algorithm>
#include <numeric>

#include "support/text.h"

namespace fusemm::native {
namespace {

constexpr int kSwizzleAlignment = 1024;

std::optional<plan::Factor> copied_factor(const GemmProblem& problem, std::size_t which) {
  const NarrowWeights* weights = problem.narrow();
  return weights != nullptr && weights->factors[which] ? factors_of(weights->format)[which] : std::nullopt;
}

std::string decoder_source(const GemmProblem& problem) {
  const NarrowWeights* weights = problem.narrow();
  if (weights == nullptr) return "";
  const Decoder& decoder = weights->decoder;
  const std::string text = format(
      "using Decoder = {};\nusing Scaling = {};\n"
      "static constexpr bool kDecoderTakesZero = {};\nstatic constexpr int kConstantZero = {};\n",
      decoder.type, decoder.scaling, decoder.takes_zero, static_cast<int>(weights->format.constant_zero));
  if (problem.table.empty()) return text;
  return text +
         format("static DEVICE float table(const Arguments& p, int part, int i) {{ return {}; }}\n", problem.table);
}

}  // namespace

int groups_per_stage(const plan::Factor& factor, int tile_k) {
  return factor.k == 0 ? 1 : static_cast<int>(ceil_div(tile_k, factor.k));
}

int64_t section_bytes(const plan::Factor& factor, DType dtype, int rows, int tile_k) {
  return round_up(ir::bytes_of(dtype, int64_t{rows} * groups_per_stage(factor, tile_k)), kLineBytes);
}

int64_t part_bytes(const GemmProblem& problem, int rows, int tile_k) {
  int64_t bytes = int64_t{rows} * tile_k * problem.weight_bits() / 8;
  for (std::size_t i = 0; i < problem.supplied.size(); ++i) {
    if (const std::optional<SuppliedFactor>& supplied = problem.supplied[i]) {
      bytes += section_bytes(supplied->factor, supplied_type(supplied->factor.dtype), rows, tile_k);
    } else if (const std::optional<plan::Factor> factor = copied_factor(problem, i)) {
      bytes += section_bytes(*factor, factor->dtype, rows, tile_k);
    }
  }
  return problem.narrow() != nullptr && problem.narrow()->is_packed ? bytes : round_up(bytes, kSwizzleAlignment);
}

std::string supplied_values_source(std::string_view name, const std::optional<SuppliedFactor>& supplied) {
  if (!supplied) return format("using {} = NoValues;\n", name);
  const plan::Factor& factor = supplied->factor;
  return format(
      "struct {} : GroupValues<{}, {}> {{\n"
      "  using Stored = {};\n"
      "  static constexpr bool kIsSupplied = true, kImmutable = {};\n"
      "  static constexpr int kVector = {}, kRowsAlike = {};\n"
      "  static DEVICE int groups(const Arguments& p) {{ return {}; }}\n"
      "  static DEVICE const char* buffer(const Arguments& p, int part) {{ return {}; }}\n"
      "  static DEVICE int64 offset(const Arguments& p, int part, int batch, int row, int column) {{\n"
      "    return {};\n  }}\n}};\n",
      name, format_name(supplied_type(factor.dtype)), factor.k, format_name(factor.dtype), supplied->immutable,
      supplied->vector, std::gcd(factor.rows, 64), supplied->groups, supplied->buffer, supplied->offset);
}

std::string weights_source(const GemmProblem& problem, std::string_view codes) {
  constexpr std::array kNames{"Scale", "Zero", "Offset"};
  std::string members = format("using Codes = {};\n{}", codes, decoder_source(problem));
  for (std::size_t i = 0; i < kNames.size(); ++i) {
    const std::optional<plan::Factor> copied = copied_factor(problem, i);
    members += copied ? format("using {} = GroupValues<{}, {}>;\n", kNames[i], format_name(copied->dtype), copied->k)
                      : supplied_values_source(kNames[i], problem.supplied[i]);
  }
  return format("struct Weights {{\n{}}};\nusing Activation = {};\n", indent(members),
                format_name(problem.tokens.data.dtype));
}

bool scales_partial_sums(const GemmProblem& problem, int tokens) {
  if (problem.token_bytes() == 1) return true;  // For FP8 it is the only exact way.
  if (problem.batch_invariant) return false;
  const NarrowWeights& weights = *problem.narrow();
  const plan::WeightFormat& format = weights.format;
  // A promotion waits for the tensor cores, so a group must last for at least two MMAs.
  return !weights.decoder.needs_scaling && format.scale && !format.offset && tokens <= 32 &&
         format.scale->k >= std::max(2 * tokens, 32);
}

}  // namespace fusemm::native
