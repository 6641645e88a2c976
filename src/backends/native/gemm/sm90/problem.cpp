#include "backends/native/gemm/sm90/problem.h"

#include <algorithm>

#include "backends/native/codegen/maxima.h"
#include "plan/features.h"
#include "support/text.h"

namespace fusemm::native::sm90 {
namespace {

using plan::Column;
using plan::Row;

constexpr int kMostStagedBytes = 8;

BlockScales block_scales(Emitter& emitter, const plan::Operand& operand, const std::optional<plan::Operand>& paired,
                         std::span<const plan::Buffer> buffers) {
  if (!operand.scale) return {};
  const plan::Access& scale = *operand.scale;
  const auto steps_by_one = [](const plan::Term& term) { return term.axis == Row && term.stride == 1; };
  BlockScales scales{address_of(emitter, scale), *format_of(operand).scale,
                     std::ranges::any_of(scale.terms, steps_by_one), buffers[scale.buffer].is_immutable()};
  if (paired) {
    scales.address = format("part == 0 ? {} : {}", scales.address, address_of(emitter, *paired->scale));
    scales.immutable &= buffers[paired->scale->buffer].is_immutable();
  }
  return scales;
}

std::string gathered_tokens(Emitter& emitter, const plan::Matmul& matmul, const Lines& tokens) {
  if (!matmul.a_rows) return "";
  ArgumentList& arguments = emitter.arguments();
  const std::string start = address_of(emitter, {tokens.buffer, tokens.dtype, tokens.base});
  const std::string pitch = arguments.number(ir::bytes_of(tokens.dtype, tokens.line_stride) / kCopyAlignment);
  return format(
      "static DEVICE const char* start(const Arguments& p) {{ return {}; }}\n"
      "static DEVICE uint32 pitch(const Arguments& p) {{ return {}; }}\n"
      "static DEVICE int bytes(const Arguments& p) {{ return {}; }}\n",
      start, pitch, arguments.number(ir::bytes_of(tokens.dtype, matmul.k)));
}

std::vector<std::string> addresses_of(Emitter& emitter, const std::vector<int>& stores) {
  std::vector<std::string> addresses;
  for (const int store : stores) addresses.push_back(address_of(emitter, emitter.expression().stores[store].access));
  return addresses;
}

/// Finds the stores that TMA can do, as many as a subtile has room for.
std::vector<int> choose_staged(const Emitter& emitter, const plan::Matmul& matmul, const plan::Request& request,
                               std::vector<Lines>& results) {
  const GridMaxima maxima(emitter, /*has_row_reductions=*/false);
  const int64_t batches = matmul.shares_rows() ? 1 : matmul.batch;
  std::vector<int> staged;
  if (plan::rearranges(matmul.epilogue)) return staged;
  int bytes = 0;
  for (int i = 0; i < std::ssize(emitter.expression().stores); ++i) {
    const plan::Store& store = emitter.expression().stores[i];
    const int size = bits_of(store.access.dtype) / 8;
    OperandReader reader(matmul, request.buffers);
    const Lines lines = reader.lines(store.access, Column, matmul.extent(), "a result");
    if (!reader.refusal().empty() || maxima.is_late(store.value) || store.block != 0 || lines.batches != batches)
      continue;
    if (size == 0 || matmul.n * size % kCopyAlignment != 0 || bytes + size > kMostStagedBytes) continue;
    bytes += size;
    staged.push_back(i);
    results.push_back(lines);
  }
  return staged;
}

}  // namespace

std::variant<Problem, std::string> describe(const plan::Matmul& matmul, const plan::Request& request) {
  Emitter emitter(matmul.epilogue, matmul.extent(), request);
  auto described = describe_gemm(matmul, request, emitter);
  if (const auto* refusal = std::get_if<std::string>(&described)) return *refusal;
  auto& common = std::get<GemmProblem>(described);

  const BlockScales token_scales = block_scales(emitter, matmul.a, {}, request.buffers);
  const BlockScales weight_scales =
      common.narrow() != nullptr ? BlockScales{} : block_scales(emitter, matmul.b, matmul.paired_b, request.buffers);
  const std::string gathered = gathered_tokens(emitter, matmul, common.tokens.data);
  common.direct_epilogue.arguments = emitter.arguments();
  std::vector<Lines> results;
  const std::vector<int> staged = choose_staged(emitter, matmul, request, results);
  return Problem{std::move(common),
                 token_scales,
                 weight_scales,
                 gathered,
                 results,
                 addresses_of(emitter, matmul.expert_rows ? staged : std::vector<int>()),
                 {generate_epilogue(emitter, matmul, staged), emitter.arguments()}};
}

}  // namespace fusemm::native::sm90
