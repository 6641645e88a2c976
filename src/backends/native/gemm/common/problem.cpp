#include "backends/native/gemm/common/problem.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "backends/native/codegen/gather.h"
#include "support/text.h"

namespace fusemm::native {
namespace {

using plan::Column;
using plan::Row;

constexpr int64_t kLargestExtent = int64_t{1} << 30;
constexpr int64_t kMostGatheredBytes = kCopyAlignment << 32;

/// For operands that the tensor cores read as they are.
bool has_instruction(const plan::Matmul& matmul) {
  const DType a = matmul.a.data.dtype, b = matmul.b.data.dtype;
  if (ir::is_fp8(a)) return matmul.compute == DType::E4M3 && ir::is_fp8(b);
  if (ir::is_half(a)) return matmul.compute == a && b == a;
  return matmul.compute == DType::S8 && matmul.accumulator == DType::S32;
}

bool fits_coordinates(const plan::Matmul& matmul) {
  const int64_t row_tiles =
      matmul.shares_rows() ? matmul.batch + ceil_div(matmul.m, 8) : matmul.batch * ceil_div(matmul.m, 8);
  return std::max({matmul.m, matmul.n, matmul.k}) <= kLargestExtent &&
         row_tiles * ceil_div(matmul.n, 64) <= kLargestExtent / 8;
}

std::array<bool, 3> copied_factors(const plan::Matmul& matmul, std::span<const plan::Buffer> buffers) {
  std::array<bool, 3> copied{};
  for (std::size_t i = 0; i < copied.size(); ++i) {
    if (!factor_of(matmul.b, i)) continue;
    OperandReader trial(matmul, buffers);
    for (const plan::Operand& part : weights_of(matmul)) trial.group_lines(part, factor_of(part, i).value());
    copied[i] = trial.refusal().empty();
  }
  return copied;
}

std::string by_part(const std::vector<std::string>& texts) {
  return texts.size() == 1 ? texts[0] : format("part == 0 ? {} : {}", texts[0], texts[1]);
}

std::string table_of(Emitter& emitter, const plan::Matmul& matmul) {
  if (!matmul.b.table) return "";
  std::vector<std::string> addresses;
  for (const plan::Operand& part : weights_of(matmul)) addresses.push_back(address_of(emitter, part.table.value()));
  return format("load<{}>({}, i)", format_name(matmul.b.table->dtype), by_part(addresses));
}

std::optional<ExpertRows> expert_rows_of(Emitter& emitter, const plan::Matmul& matmul,
                                         std::span<const plan::Buffer> buffers) {
  if (!matmul.expert_rows) return std::nullopt;
  const auto& [counts, masked] = *matmul.expert_rows;
  ExpertRows rows{matmul.batch, masked, format("load<s32>({}, 0)", address_of(emitter, counts))};
  rows.is_routed = !masked && buffers[counts.buffer].role == plan::Buffer::Role::Temporary;
  if (matmul.a_rows) rows.token = gathered_row(emitter, *matmul.a_rows);
  return rows;
}

/// The bytes of an element of each whole matrix that the epilogue reads or writes.
std::vector<double> matrix_bytes(const plan::Expression& epilogue) {
  std::vector<double> bytes;
  const auto add = [&](const plan::Access& access) {
    if (access.block(Column) == 1 && access.block(Row) != 0) bytes.push_back(bits_of(access.dtype) / 8.0);
  };
  for (const plan::Value& value : epilogue.values) add(value.access);
  bool has_sections = false;  // Together they are one matrix.
  for (const plan::Store& store : epilogue.stores) {
    if (!store.section || !std::exchange(has_sections, true)) add(store.access);
  }
  return bytes;
}

}  // namespace

std::vector<plan::Operand> weights_of(const plan::Matmul& matmul) {
  return matmul.paired_b ? std::vector{matmul.b, *matmul.paired_b} : std::vector{matmul.b};
}

std::string address_of(Emitter& emitter, const plan::Access& access) {
  const std::string buffer = emitter.arguments().pointer(access.buffer);
  return format("{} + byte_offset<{}>({})", buffer, format_name(access.dtype), emitter.offset(access));
}

SuppliedFactor supplied_factor(Emitter& emitter, std::span<const plan::Operand> parts, std::size_t which, int64_t k,
                               std::span<const plan::Buffer> buffers) {
  const plan::Access& first = factor_of(parts[0], which).value();
  const int64_t groups = groups_of(first, k);
  SuppliedFactor supplied{.factor = factors_of(format_of(parts[0]))[which].value(),
                          .groups = emitter.arguments().number(groups),
                          .vector = static_cast<int>(std::gcd(groups, 128 / bits_of(first.dtype)))};
  std::vector<std::string> pointers, offsets;
  for (const plan::Operand& part : parts) {
    const plan::Access& factor = factor_of(part, which).value();
    supplied.vector = by_groups(factor).vector_width(Column, buffers[factor.buffer].alignment, supplied.vector);
    supplied.immutable &= buffers[factor.buffer].is_immutable();
    pointers.push_back(emitter.arguments().pointer(factor.buffer));
    offsets.push_back(emitter.offset(by_groups(factor)));
  }
  supplied.buffer = by_part(pointers);
  supplied.offset = by_part(offsets);
  return supplied;
}

std::variant<GemmProblem, std::string> describe_gemm(const plan::Matmul& matmul, const plan::Request& request,
                                                     Emitter& emitter) {
  OperandReader reader(matmul, request.buffers);
  const bool is_mixed = bits_of(matmul.b.data.dtype) < bits_of(matmul.a.data.dtype);
  reader.require(
      is_mixed || has_instruction(matmul),
      format("the tuned kernels do not multiply {} by {}", name_of(matmul.a.data.dtype), name_of(matmul.b.data.dtype)));
  reader.require(matmul.k > 0, "K is 0");
  reader.require(!matmul.expert_rows || matmul.batch <= kMostExperts,
                 format("there are more than {} experts", kMostExperts));
  reader.require(fits_coordinates(matmul), "the matmul is too large for 32-bit tile coordinates");
  if (!reader.refusal().empty()) return reader.refusal();
  if (is_mixed) {
    const auto packed = narrow_packing(use_of(matmul, matmul.b));
    if (const auto* refusal = std::get_if<std::string>(&packed)) return *refusal;
  }

  const Dense tokens = reader.dense(matmul.a, matmul.a_extent()[Row], "the first operand");
  reader.require(!matmul.a_rows || ir::bytes_of(tokens.data.dtype, matmul.k) % kCopyAlignment == 0,
                 format("the gathered rows are not a multiple of {} bytes long", kCopyAlignment));
  reader.require(!matmul.a_rows || request.buffers[tokens.data.buffer].bytes <= kMostGatheredBytes,
                 "the tokens are too large to gather with 32-bit offsets");
  // Along its lines a copy must start at a multiple of 16 bytes, and an expert's rows start anywhere.
  reader.require(!tokens.mn_major || !matmul.shares_rows(), "the experts' rows are not contiguous along K");
  const std::array<bool, 3> copied = copied_factors(matmul, request.buffers);
  std::vector<Weights> parts;
  for (const plan::Operand& part : weights_of(matmul)) {
    parts.push_back(is_mixed ? Weights(reader.narrow(part, copied))
                             : Weights(reader.dense(part, matmul.n, "the second operand")));
  }
  if (!reader.refusal().empty()) return reader.refusal();

  const std::vector<double> matrices = matrix_bytes(matmul.epilogue);
  std::array<std::optional<SuppliedFactor>, 3> supplied;
  for (std::size_t i = 0; i < supplied.size(); ++i) {
    if (is_mixed && factor_of(matmul.b, i) && !copied[i])
      supplied[i] = supplied_factor(emitter, weights_of(matmul), i, matmul.k, request.buffers);
  }
  // The fields are worked out in order, so the epilogue's arguments include those of the scales and experts.
  return GemmProblem{.batch = matmul.batch,
                     .m = matmul.m,
                     .n = matmul.n,
                     .k = matmul.k,
                     .tokens = tokens,
                     .parts = parts,
                     .supplied = supplied,
                     .table = table_of(emitter, matmul),
                     .expert_rows = expert_rows_of(emitter, matmul, request.buffers),
                     .accumulator = matmul.accumulator,
                     .precise = ir::is_fp8(tokens.data.dtype) && matmul.precision != Precision::Fast,
                     .direct_epilogue = {generate_epilogue(emitter, matmul), emitter.arguments()},
                     .matrices = static_cast<int>(matrices.size()),
                     .result_bytes = std::reduce(matrices.begin(), matrices.end()),
                     .prologue = prologue_of(matmul, request),
                     .combine = combine_of(matmul, request),
                     .target = request.target,
                     .pdl = request.pdl,
                     .batch_invariant = request.batch_invariant};
}

}  // namespace fusemm::native
