#include "backends/native/gemm/sm80/problem.h"

#include "backends/native/gemm/sm80/family.h"
#include "support/text.h"

namespace fusemm::native::sm80 {
namespace {

/// cp.async takes whole chunks, and a CopySource counts them in 32 bits.
std::string refusal_of(const Lines& lines, std::string_view what, bool is_along_k = true) {
  constexpr int64_t kMostBytes = kCopyAlignment << 30;
  if (ir::bytes_of(lines.dtype, std::max(lines.length, lines.line_stride)) > kMostBytes)
    return format("the rows of {} are more than {} bytes long or apart", what, kMostBytes);
  if (is_along_k && lines.length * bits_of(lines.dtype) % (8 * kCopyAlignment) != 0)
    return format("the rows of {} are not a multiple of {} bytes long", what, kCopyAlignment);
  return "";
}

std::string refusal_of(const Dense& operand, std::string_view what) {
  return operand.mn_major ? format("{} is not contiguous along K", what) : refusal_of(operand.data, what);
}

/// Whether the last chunk of the last line lies within the buffer.
bool has_whole_chunks(const Lines& lines, std::span<const plan::Buffer> buffers) {
  const int64_t end =
      lines.base + (lines.batches - 1) * lines.batch_stride + (lines.lines - 1) * lines.line_stride + lines.length;
  return round_up(ir::bytes_of(lines.dtype, end), kCopyAlignment) <= buffers[lines.buffer].bytes;
}

/// Threads load the factors that TMA could copy, but cp.async cannot.
void supply_ragged_factors(Problem& problem, const plan::Matmul& matmul, const plan::Request& request,
                           Emitter& emitter) {
  for (std::size_t i = 0; i < problem.supplied.size(); ++i) {
    const auto can_be_copied = [&](const Weights& part) {
      const std::optional<Lines>& lines = std::get<NarrowWeights>(part).factors[i];
      return !lines || (has_whole_chunks(*lines, request.buffers) && refusal_of(*lines, "it", false).empty());
    };
    if (std::ranges::all_of(problem.parts, can_be_copied)) continue;
    for (Weights& part : problem.parts) std::get<NarrowWeights>(part).factors[i].reset();
    problem.supplied[i] = supplied_factor(emitter, weights_of(matmul), i, matmul.k, request.buffers);
  }
}

}  // namespace

std::variant<plan::Packing, std::string> packing(const plan::WeightUse& use) {
  // `portable` then runs the matmul, and it reads K-major codes much faster.
  std::string refusal = refusal_of(Lines{.dtype = use.activations.codes, .length = use.k}, "the first operand");
  if (!refusal.empty()) return refusal;
  return narrow_packing(use);
}

bool transposes(const plan::Matmul& matmul, const plan::Access& data) {
  // No library takes narrow weights, so the choice for their tokens is between a copy and `portable`.
  const bool meets_narrow_weights =
      data == matmul.a.data && ir::is_half(data.dtype) && bits_of(matmul.b.data.dtype) < 16;
  return plan::repays_transposing(matmul, data) ||
         (meets_narrow_weights && std::holds_alternative<plan::Packing>(packing(use_of(matmul, matmul.b))));
}

std::variant<Problem, std::string> describe(const plan::Matmul& matmul, const plan::Request& request) {
  Emitter emitter(matmul.epilogue, matmul.extent(), request);
  auto described = describe_gemm(matmul, request, emitter);
  if (const auto* refusal = std::get_if<std::string>(&described)) return *refusal;
  Problem problem{std::get<GemmProblem>(std::move(described))};
  const NarrowWeights* narrow = problem.narrow();
  for (const std::string& refusal : {refusal_of(problem.tokens, "the first operand"),
                                     narrow != nullptr ? refusal_of(narrow->codes, "the second operand")
                                                       : refusal_of(*problem.dense(), "the second operand")}) {
    if (!refusal.empty()) return refusal;
  }

  if (narrow != nullptr) {
    supply_ragged_factors(problem, matmul, request, emitter);
  } else if (matmul.b.scale) {
    problem.supplied[0] = supplied_factor(emitter, weights_of(matmul), 0, matmul.k, request.buffers);
  }
  if (matmul.a.scale) problem.token_scales = supplied_factor(emitter, {&matmul.a, 1}, 0, matmul.k, request.buffers);
  problem.direct_epilogue.arguments = emitter.arguments();
  if (request.batch_invariant) problem.fixed_order = order_for_any_count(problem);
  return problem;
}

}  // namespace fusemm::native::sm80
