#include "passes/steps/gathered.h"

namespace fusemm::passes {
namespace {

// A piece whose rows are taken from another instruction.
struct Taken {
  Piece rows;    // Over Row.
  Piece source;  // With `height` rows.
  int64_t height = 1;
};

std::optional<Taken> match_taken(Walker& walker, const Piece& piece, const Point& extent) {
  if (piece.node == kMinusOne || piece.is_inverse || walker.traits[piece.node].is_deep) return std::nullopt;
  const ir::Node& node = walker.graph[piece.node];
  if (node.op != ir::Op::Gather || node.dimensions()[0] != 0) return std::nullopt;
  const TensorType& indices = walker.graph[node.operands[1]].type;
  if (indices.elements() != extent[Row]) return std::nullopt;
  const int64_t width = node.type.elements() / extent[Row], height = walker.graph[node.operands[0]].type.shape[0];
  const Index row = Index::variable(Row, extent[Row]);
  const Index column = piece.index - row * width;
  if (!column.is_known() || (column.axes() & ~bit(Column)) != 0 || column.least() < 0 || column.most() >= width)
    return std::nullopt;
  walker.passed.insert(piece.node);
  return Taken{walker.peel({node.operands[1], row}),
               walker.peel({node.operands[0], Index::variable(Row, height) * width + column}), height};
}

// Kernels copy the rows 16 bytes at a time.
bool is_whole_copies(int64_t elements, DType dtype) { return elements * bits_of(dtype) % 128 == 0; }

bool has_aligned_rows(const plan::Access& access, int64_t alignment) {
  const int64_t pitch = access.stride(Row).value_or(-1);
  return access.stride(Column) == 1 && pitch >= 0 && is_whole_copies(pitch, access.dtype) &&
         is_whole_copies(access.base, access.dtype) && alignment % 16 == 0;
}

}  // namespace

std::optional<Side> read_gathered(Planner& planner, Walker& walker, const Dequantization& parts, const Point& extent) {
  const bool is_only_scaled = !parts.fields && parts.zeros.empty() && parts.offsets.empty() && parts.constant_zero == 0;
  if (!is_only_scaled || parts.scales.size() > 1 || !is_whole_copies(extent[Column], parts.dtype)) return std::nullopt;
  Walker trial(planner);
  const auto dtype_of = [&](const Piece& piece) { return planner.graph[piece.node].type.dtype; };
  const std::optional<Taken> data = match_taken(trial, parts.data, extent);
  if (!data || dtype_of(data->source) != parts.dtype || dtype_of(data->rows) != DType::S32) return std::nullopt;
  // A few rows of a large table are better computed on their own.
  if (data->height > extent[Row] && planner.graph[data->source.node].op != ir::Op::Parameter) return std::nullopt;
  const std::optional<Taken> scale = parts.scales.empty() ? std::nullopt : match_taken(trial, parts.scales[0], extent);
  if (!parts.scales.empty() && (!scale || scale->rows != data->rows || scale->height != data->height))
    return std::nullopt;

  const auto read = [&](const Piece& piece) { return planner.read(piece.node, false, "").access(piece.index); };
  planner.read_operand(data->source.node, parts.dtype, data->source.index, {1, data->height, extent[Column]}, "");
  const std::optional<plan::Access> codes = planner.find(data->source.node, data->source.index, has_aligned_rows);
  const std::optional<plan::Access> rows = read(data->rows);
  const std::optional<plan::Access> scales = scale ? read(scale->source) : std::nullopt;
  if (!codes || !rows || (scale && (!scales || scales->block(Column) == 0))) return std::nullopt;
  walker.passed.merge(trial.passed);
  return Side{.operand = {*codes, scales},
              .extent = extent,
              .factors = parts.factors,
              .rows = plan::RowGather{*rows, data->height}};
}

}  // namespace fusemm::passes
