#include "backends/native/gemm/sm90/problem.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/native/codegen/maxima.h"
#include "support/text.h"

namespace fusemm::native::sm90 {
namespace {

using plan::Batch;
using plan::Column;
using plan::Row;

constexpr int64_t kCopyAlignment = 16;
constexpr int64_t kLargestExtent = int64_t{1} << 30;
constexpr int kMostStagedBytes = 8;
constexpr int64_t kMostExperts = 1024;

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

  Int4 int4(const plan::Operand& operand, bool fp8_activations) {
    require_decodable(operand, fp8_activations);
    const int64_t batch = operand.data.block(Batch) == 0 ? 1 : matmul_.batch;
    Int4 weights{.codes = operand.data, .order = {batch, matmul_.n, matmul_.k, fp8_activations}};
    require(operand.data.terms == weights.order.terms(), "4-bit weights are packed only when they are constant");
    weights.immutable = is_immutable(operand.data);
    const auto read = [&](const std::optional<plan::Access>& access, std::string_view what) {
      if (!access) return std::optional<GroupValues>();
      weights.immutable &= is_immutable(*access);
      require((access->block(Batch) != 0) == (batch > 1), format("{} is not batched as the codes are", what));
      return std::optional(group_values(*access, what));
    };
    weights.scale = read(operand.scale, "the weights' scale");
    weights.zero = read(operand.zero, "the weights' zero point");
    weights.offset = read(operand.offset, "the weights' offset");
    weights.constant_zero = refusal_.empty() ? static_cast<int>(operand.constant_zero) : 0;
    return weights;
  }

 private:
  bool is_immutable(const plan::Access& access) const { return buffers_[access.buffer].is_immutable(); }

  /// Comes before the layout, since weights that fail here are not packed in fragment order either.
  void require_decodable(const plan::Operand& operand, bool fp8_activations) {
    for (const std::optional<plan::Access>& values : {operand.scale, operand.zero, operand.offset}) {
      if (!values) continue;
      const int64_t group = values->block(Column);
      require(group == 32 || group % 64 == 0,
              format("the weights have groups of {}, not 32 or a multiple of 64", group));
      require(values->dtype != DType::F64, format("the weights' groups have {} values", name_of(values->dtype)));
    }
    // The decoders are exact while the whole zero point is a small integer, and code - zero is within 16 for FP8.
    const double zero = operand.constant_zero;
    const double least = operand.data.dtype == DType::S4 ? -8 : 0;
    const bool in_range = zero >= (operand.zero ? 0 : least) && zero <= (operand.zero ? 1 : least + 16);
    require(!operand.zero || operand.zero->dtype != DType::S4 || least < 0,
            "the codes are unsigned and their zero point is not");
    require(zero == std::round(zero) && in_range, format("the zero point {} is not one of the 4-bit codes", zero));
    if (fp8_activations) {
      require(!operand.offset && (!operand.zero || operand.zero->dtype == operand.data.dtype),
              "with FP8 activations the weights can have only a 4-bit zero point, and no offset");
      require(matmul_.compute == DType::E4M3, "the weights less their zero point are not exact in FP8");
    }
  }

  GroupValues group_values(plan::Access access, std::string_view what) {
    const int64_t group = access.block(Column);
    for (plan::Term& term : access.terms) {
      if (term.axis == Column) term.divisor /= group;
    }
    return {lines(access, Row, {matmul_.batch, matmul_.n, group == 0 ? 1 : ceil_div(matmul_.k, group)}, what), group};
  }

  const plan::Matmul& matmul_;
  std::span<const plan::Buffer> buffers_;
  std::string refusal_;
};

bool has_instruction(const plan::Matmul& matmul) {
  const DType a = matmul.a.data.dtype, b = matmul.b.data.dtype;
  if (ir::is_fp8(a)) return ir::is_int4(b) || (matmul.compute == DType::E4M3 && ir::is_fp8(b));
  if (ir::is_half(a)) return matmul.compute == a && (b == a || ir::is_int4(b));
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
  if (!operand.scale || ir::is_int4(operand.data.dtype)) return {};
  const plan::Access& scale = *operand.scale;
  const auto steps_by_one = [](const plan::Term& term) { return term.axis == Row && term.stride == 1; };
  BlockScales scales{address_of(emitter, scale), scale.dtype, scale.block(Row),
                     std::ranges::any_of(scale.terms, steps_by_one), buffers[scale.buffer].is_immutable()};
  if (paired) {
    scales.address = format("part == 0 ? {} : {}", scales.address, address_of(emitter, *paired->scale));
    scales.immutable &= buffers[paired->scale->buffer].is_immutable();
  }
  return scales;
}

ExpertRows expert_rows_of(Emitter& emitter, const plan::ExpertRows& expert_rows, const std::vector<int>& staged) {
  ExpertRows result{expert_rows.masked, format("load<s32>({}, 0)", address_of(emitter, expert_rows.counts))};
  for (const int store : staged) {
    result.staged_addresses.push_back(address_of(emitter, emitter.expression().stores[store].access));
  }
  return result;
}

/// Finds the stores that TMA can do, as many as a subtile has room for.
std::vector<int> choose_staged(const Emitter& emitter, const plan::Matmul& matmul, const plan::Request& request,
                               std::vector<TmaTensor>& results) {
  const GridMaxima maxima(emitter, /*has_row_reductions=*/false);
  const int64_t batches = matmul.shares_rows() ? 1 : matmul.batch;
  std::vector<int> staged;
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
  for (const plan::Store& store : epilogue.stores) add(store.access);
  return bytes;
}

}  // namespace

bool Int4::suits_tile_k(int tile_k) const {
  return std::ranges::all_of(std::array{&scale, &zero, &offset}, [&](const std::optional<GroupValues>* values) {
    return !*values || (*values)->group % tile_k == 0 || tile_k % (*values)->group == 0;
  });
}

std::variant<Problem, std::string> describe(const plan::Matmul& matmul, const plan::Request& request) {
  Reader reader(matmul, request.buffers);
  reader.require(request.target.is_hopper(), format("the tuned kernels are for sm_90, not {}", request.target.name()));
  reader.require(has_instruction(matmul), format("the tuned kernels do not multiply {} by {}",
                                                 name_of(matmul.a.data.dtype), name_of(matmul.b.data.dtype)));
  reader.require(matmul.k > 0, "K is 0");
  reader.require(!matmul.expert_rows || matmul.batch <= kMostExperts,
                 format("there are more than {} experts", kMostExperts));
  reader.require(fits_coordinates(matmul), "the matmul is too large for 32-bit tile coordinates");
  if (!reader.refusal().empty()) return reader.refusal();

  const Dense tokens = reader.dense(matmul.a, matmul.m, "the first operand");
  // Along its lines a box must start at a multiple of 16 bytes, and an expert's rows start anywhere.
  reader.require(!tokens.mn_major || !matmul.shares_rows(), "the experts' rows are not contiguous along K");
  const auto weights = [&](const plan::Operand& operand) -> Weights {
    if (ir::is_int4(operand.data.dtype)) return reader.int4(operand, ir::is_fp8(tokens.data.dtype));
    return reader.dense(operand, matmul.n, "the second operand");
  };
  std::vector<Weights> parts{weights(matmul.b)};
  if (matmul.paired_b) parts.push_back(weights(*matmul.paired_b));
  if (!reader.refusal().empty()) return reader.refusal();

  Emitter emitter(matmul.epilogue, matmul.extent(), request.buffers);
  std::vector<TmaTensor> results;
  const std::vector<int> staged = choose_staged(emitter, matmul, request, results);
  const std::vector<double> matrices = matrix_bytes(matmul.epilogue);
  // The fields are worked out in order, so the epilogues' arguments include those of the scales and experts.
  return Problem{.batch = matmul.batch,
                 .m = matmul.m,
                 .n = matmul.n,
                 .k = matmul.k,
                 .tokens = tokens,
                 .parts = parts,
                 .token_scales = block_scales(emitter, matmul.a, {}, request.buffers),
                 .weight_scales = block_scales(emitter, matmul.b, matmul.paired_b, request.buffers),
                 .expert_rows = matmul.expert_rows ? std::optional(expert_rows_of(emitter, *matmul.expert_rows, staged))
                                                   : std::nullopt,
                 .accumulator = matmul.accumulator,
                 .precise = ir::is_fp8(tokens.data.dtype) && matmul.precision != Precision::Fast,
                 .direct_epilogue = bind_epilogue(emitter, matmul, {}),
                 .staged_epilogue = bind_epilogue(emitter, matmul, staged),
                 .staged = results,
                 .matrices = static_cast<int>(matrices.size()),
                 .result_bytes = std::reduce(matrices.begin(), matrices.end()),
                 .target = request.target,
                 .pdl = request.pdl};
}

}  // namespace fusemm::native::sm90
