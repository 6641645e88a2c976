#include "backends/native/gemm/sm90/problem.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "backends/native/codegen/gather.h"
#include "backends/native/codegen/maxima.h"
#include "backends/native/gemm/common/fragment_order.h"
#include "plan/features.h"
#include "support/text.h"

namespace fusemm::native::sm90 {
namespace {

using plan::Batch;
using plan::Column;
using plan::Row;

constexpr int64_t kCopyAlignment = 16;
constexpr int64_t kLargestExtent = int64_t{1} << 30;
constexpr int64_t kMostGatheredBytes = kCopyAlignment << 32;
constexpr int kMostStagedBytes = 8;

const std::optional<plan::Access>& factor_of(const plan::Operand& operand, std::size_t which) {
  return which == 0 ? operand.scale : which == 1 ? operand.zero : operand.offset;
}

int64_t groups_of(const plan::Access& factor, int64_t k) {
  return factor.block(Column) == 0 ? 1 : ceil_div(k, factor.block(Column));
}

/// With columns that count groups, and not K.
plan::Access by_groups(plan::Access factor) {
  const int64_t group = factor.block(Column);
  for (plan::Term& term : factor.terms) {
    if (term.axis == Column) term.divisor /= group;
  }
  return factor;
}

/// The same bytes as plain K-major codes, if they would be that with the two nibbles of each exchanged.
std::optional<plan::Access> with_low_nibbles_first(plan::Access codes) {
  const plan::Term within{.axis = Column, .stride = -1, .modulus = 2},
      across{.axis = Column, .stride = 2, .divisor = 2};
  if (!ir::is_sub_byte(codes.dtype) || std::erase(codes.terms, within) + std::erase(codes.terms, across) != 2)
    return std::nullopt;
  codes.terms.push_back({.axis = Column});
  --codes.base;
  return codes;
}

/// Reads the parts of a matmul, and keeps the first reason against it.
class Reader {
 public:
  Reader(const plan::Matmul& matmul, std::span<const plan::Buffer> buffers) : matmul_(matmul), buffers_(buffers) {}

  const std::string& refusal() const { return refusal_; }

  void require(bool condition, const std::string& reason) {
    if (!condition && refusal_.empty()) refusal_ = reason;
  }

  /// `access` with its lines along `inner`, stacked along the other axis of the matrix.
  TmaTensor lines(const plan::Access& access, plan::Axis inner, const plan::Point& extent, std::string_view what) {
    const plan::Axis outer = inner == Row ? Column : Row;
    const int64_t line_stride = access.stride(outer).value_or(-1);
    const int64_t batch_stride = access.stride(Batch).value_or(-1);
    require(access.stride(inner) == 1 || extent[inner] == 1,
            format("{} is not contiguous along {}", what, inner == Column ? "K" : "its rows"));
    require(batch_stride >= 0 && (line_stride > 0 || extent[outer] == 1), format("{} is not a strided matrix", what));
    const auto aligned = [&](int64_t elements) { return elements * bits_of(access.dtype) % (8 * kCopyAlignment) == 0; };
    for (const int64_t stride : {line_stride, batch_stride}) {
      require(aligned(stride), format("{} has a stride of {} bytes, which is not a multiple of {}", what,
                                      ir::bytes_of(access.dtype, stride), kCopyAlignment));
    }
    require(aligned(access.base) && buffers_[access.buffer].alignment % kCopyAlignment == 0,
            format("{} does not start at a multiple of {} bytes", what, kCopyAlignment));
    return {access.buffer, access.dtype,  access.base,
            extent[inner], extent[outer], batch_stride > 0 ? extent[Batch] : 1,
            line_stride,   batch_stride};
  }

  Dense dense(const plan::Operand& operand, int64_t rows, std::string_view what) {
    require(!operand.zero && !operand.offset && operand.constant_zero == 0, format("{} has a zero point", what));
    require(!operand.table, format("{} is looked up in a table", what));
    if (const std::optional<plan::Access>& scale = operand.scale) {
      const bool both_fp8 = ir::is_fp8(matmul_.a.data.dtype) && ir::is_fp8(matmul_.b.data.dtype);
      require(both_fp8 && scale->block(Column) % kScaleK == 0,
              format("{} has scales that vary along K, other than FP8's in blocks of {}", what, kScaleK));
      require(ir::is_half(scale->dtype) || scale->dtype == DType::F32,
              format("{} has {} scales", what, name_of(scale->dtype)));
    }
    const bool mn_major = ir::is_half(operand.data.dtype) && operand.data.stride(Row) == 1 && matmul_.k > 1;
    return {lines(operand.data, mn_major ? Row : Column, {matmul_.batch, rows, matmul_.k}, what), mn_major,
            is_immutable(operand.data)};
  }

  /// `copied` says which factors go by TMA.
  NarrowWeights narrow(const plan::Operand& operand, const std::array<bool, 3>& copied) {
    const plan::WeightUse use = use_of(matmul_, operand);
    const FragmentOrder order = FragmentOrder::of(use);
    NarrowWeights weights{use.weights, std::get<Decoder>(decoder_for(use)), operand.data.terms == order.terms()};
    const std::optional<plan::Access> swapped = with_low_nibbles_first(operand.data);
    weights.is_high_first = swapped.has_value();
    weights.codes = weights.is_packed
                        ? units(operand.data, order)
                        : lines(swapped.value_or(operand.data), Column, {matmul_.batch, matmul_.n, matmul_.k},
                                "the second operand, which is not packed,");
    weights.immutable = is_immutable(operand.data);
    for (std::size_t i = 0; i < copied.size(); ++i) {
      if (!copied[i]) continue;
      weights.factors[i] = group_lines(operand, factor_of(operand, i).value());
      weights.immutable &= is_immutable(factor_of(operand, i).value());
    }
    return weights;
  }

  TmaTensor group_lines(const plan::Operand& operand, const plan::Access& factor) {
    require((factor.block(Batch) != 0) == (operand.data.block(Batch) != 0), "it is not batched as the codes are");
    return lines(by_groups(factor), Row, {matmul_.batch, matmul_.n, groups_of(factor, matmul_.k)}, "it");
  }

 private:
  bool is_immutable(const plan::Access& access) const { return buffers_[access.buffer].is_immutable(); }

  static TmaTensor units(const plan::Access& codes, const FragmentOrder& order) {
    const int64_t line = order.row_units() * FragmentOrder::kUnitBytes / 8;
    return {
        codes.buffer,          DType::F64, codes.base * order.code_bits / 64, line, order.k_units(), order.batch, line,
        line * order.k_units()};
  }

  const plan::Matmul& matmul_;
  std::span<const plan::Buffer> buffers_;
  std::string refusal_;
};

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

std::string address_of(Emitter& emitter, const plan::Access& access) {
  const std::string buffer = emitter.arguments().pointer(access.buffer);
  return format("{} + byte_offset<{}>({})", buffer, format_name(access.dtype), emitter.offset(access));
}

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

std::vector<plan::Operand> weights_of(const plan::Matmul& matmul) {
  return matmul.paired_b ? std::vector{matmul.b, *matmul.paired_b} : std::vector{matmul.b};
}

std::array<bool, 3> factors_for_tma(const plan::Matmul& matmul, std::span<const plan::Buffer> buffers) {
  std::array<bool, 3> copied{};
  for (std::size_t i = 0; i < copied.size(); ++i) {
    if (!factor_of(matmul.b, i)) continue;
    Reader trial(matmul, buffers);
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

SuppliedFactor supplied_factor(Emitter& emitter, const plan::Matmul& matmul, std::size_t which,
                               std::span<const plan::Buffer> buffers) {
  const plan::Access& first = factor_of(matmul.b, which).value();
  const int64_t groups = groups_of(first, matmul.k);
  SuppliedFactor supplied{.groups = emitter.arguments().number(groups),
                          .vector = static_cast<int>(std::gcd(groups, 128 / bits_of(first.dtype)))};
  std::vector<std::string> pointers, offsets;
  for (const plan::Operand& part : weights_of(matmul)) {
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

std::optional<ExpertRows> expert_rows_of(Emitter& emitter, const plan::Matmul& matmul,
                                         std::span<const plan::Buffer> buffers) {
  if (!matmul.expert_rows) return std::nullopt;
  const auto& [counts, masked] = *matmul.expert_rows;
  ExpertRows rows{matmul.batch, masked, format("load<s32>({}, 0)", address_of(emitter, counts))};
  rows.is_routed = !masked && buffers[counts.buffer].role == plan::Buffer::Role::Temporary;
  if (matmul.a_rows) rows.token = gathered_row(emitter, *matmul.a_rows);
  return rows;
}

std::string gathered_tokens(Emitter& emitter, const plan::Matmul& matmul, const TmaTensor& tokens) {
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
                               std::vector<TmaTensor>& results) {
  const GridMaxima maxima(emitter, /*has_row_reductions=*/false);
  const int64_t batches = matmul.shares_rows() ? 1 : matmul.batch;
  std::vector<int> staged;
  if (plan::rearranges(matmul.epilogue)) return staged;
  int bytes = 0;
  for (int i = 0; i < std::ssize(emitter.expression().stores); ++i) {
    const plan::Store& store = emitter.expression().stores[i];
    const int size = bits_of(store.access.dtype) / 8;
    Reader reader(matmul, request.buffers);
    const TmaTensor lines = reader.lines(store.access, Column, matmul.extent(), "a result");
    if (!reader.refusal().empty() || maxima.is_late(store.value) || store.block != 0 || lines.batches != batches)
      continue;
    if (size == 0 || matmul.n * size % kCopyAlignment != 0 || bytes + size > kMostStagedBytes) continue;
    bytes += size;
    staged.push_back(i);
    results.push_back(lines);
  }
  return staged;
}

BoundEpilogue bind_epilogue(Emitter emitter, const plan::Matmul& matmul, const std::vector<int>& staged) {
  EpilogueCode code = generate_epilogue(emitter, matmul, staged);
  return {std::move(code), emitter.arguments()};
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

std::optional<Prologue> prologue_of(const plan::Matmul& matmul, std::span<const plan::Buffer> buffers) {
  const int most_consumers = std::max<int>(plan::reach_of(matmul.epilogue) / 64, 3);
  if (!matmul.prologue) return std::nullopt;
  Prologue prologue{matmul.prologue->rows / matmul.m};
  // For each, every warp takes a word or two of kPrologueBytes.
  const int most_reductions = most_consumers < 4 ? 4 : 3;
  if (std::ranges::count_if(matmul.prologue->body.values, is_row_reduction) > most_reductions)
    fail("a prologue has at most {} reductions", most_reductions);
  for (int consumers = 1; consumers <= most_consumers; ++consumers)
    prologue.by_consumers.push_back(generate_guest("prologue", *matmul.prologue, buffers, 128 * consumers));
  return prologue;
}

std::optional<Combine> combine_of(const plan::Matmul& matmul, std::span<const plan::Buffer> buffers) {
  if (!matmul.combine) return std::nullopt;
  Combine combine{matmul.combine->rows};
  for (int consumers = 1; consumers <= 3; ++consumers) {
    try {
      combine.by_consumers.emplace_back(
          generate_guest("combine", *matmul.combine, buffers, 128 * consumers, 64 * consumers));
    } catch (const Error&) {
      combine.by_consumers.emplace_back();
    }
  }
  return combine;
}

}  // namespace

bool NarrowWeights::suits_tile_k(int tile_k) const {
  return std::ranges::all_of(factors_of(format), [&](const std::optional<plan::Factor>& factor) {
    return !factor || factor->k % tile_k == 0 || tile_k % factor->k == 0;
  });
}

std::variant<Problem, std::string> describe(const plan::Matmul& matmul, const plan::Request& request) {
  Reader reader(matmul, request.buffers);
  reader.require(request.target.is_hopper(), format("the tuned kernels are for sm_90, not {}", request.target.name()));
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
    const auto packed = packing(use_of(matmul, matmul.b));
    if (const auto* refusal = std::get_if<std::string>(&packed)) return *refusal;
  }

  const Dense tokens = reader.dense(matmul.a, matmul.a_extent()[Row], "the first operand");
  reader.require(!matmul.a_rows || ir::bytes_of(tokens.data.dtype, matmul.k) % kCopyAlignment == 0,
                 format("the gathered rows are not a multiple of {} bytes long", kCopyAlignment));
  reader.require(!matmul.a_rows || request.buffers[tokens.data.buffer].bytes <= kMostGatheredBytes,
                 "the tokens are too large to gather with 32-bit offsets");
  // Along its lines a box must start at a multiple of 16 bytes, and an expert's rows start anywhere.
  reader.require(!tokens.mn_major || !matmul.shares_rows(), "the experts' rows are not contiguous along K");
  const std::array<bool, 3> copied = factors_for_tma(matmul, request.buffers);
  std::vector<Weights> parts;
  for (const plan::Operand& part : weights_of(matmul)) {
    parts.push_back(is_mixed ? Weights(reader.narrow(part, copied))
                             : Weights(reader.dense(part, matmul.n, "the second operand")));
  }
  if (!reader.refusal().empty()) return reader.refusal();

  Emitter emitter(matmul.epilogue, matmul.extent(), request.buffers);
  std::vector<TmaTensor> results;
  const std::vector<int> staged = choose_staged(emitter, matmul, request, results);
  const std::vector<double> matrices = matrix_bytes(matmul.epilogue);
  std::array<std::optional<SuppliedFactor>, 3> supplied;
  for (std::size_t i = 0; i < supplied.size(); ++i) {
    if (is_mixed && factor_of(matmul.b, i) && !copied[i])
      supplied[i] = supplied_factor(emitter, matmul, i, request.buffers);
  }
  // The fields are worked out in order, so the epilogues' arguments include those of the scales and experts.
  return Problem{
      .batch = matmul.batch,
      .m = matmul.m,
      .n = matmul.n,
      .k = matmul.k,
      .tokens = tokens,
      .parts = parts,
      .token_scales = block_scales(emitter, matmul.a, {}, request.buffers),
      .weight_scales = is_mixed ? BlockScales{} : block_scales(emitter, matmul.b, matmul.paired_b, request.buffers),
      .supplied = supplied,
      .table = table_of(emitter, matmul),
      .expert_rows = expert_rows_of(emitter, matmul, request.buffers),
      .gathered_tokens = gathered_tokens(emitter, matmul, tokens.data),
      .staged = results,
      .staged_addresses = addresses_of(emitter, matmul.expert_rows ? staged : std::vector<int>()),
      .accumulator = matmul.accumulator,
      .precise = ir::is_fp8(tokens.data.dtype) && matmul.precision != Precision::Fast,
      .direct_epilogue = bind_epilogue(emitter, matmul, {}),
      .staged_epilogue = bind_epilogue(emitter, matmul, staged),
      .matrices = static_cast<int>(matrices.size()),
      .result_bytes = std::reduce(matrices.begin(), matrices.end()),
      .prologue = prologue_of(matmul, request.buffers),
      .combine = combine_of(matmul, request.buffers),
      .target = request.target,
      .pdl = request.pdl};
}

}  // namespace fusemm::native::sm90
