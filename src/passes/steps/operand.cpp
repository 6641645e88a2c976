#include "passes/steps/operand.h"

#include <algorithm>
#include <numeric>

#include "passes/steps/gathered.h"
#include "support/text.h"

namespace fusemm::passes {
namespace {

using ir::Op;

class SideReader {
 public:
  SideReader(Planner& planner, Walker& walker, const ir::Node& dot)
      : planner_(planner), graph_(planner.graph), walker_(walker), dot_(dot) {}

  Side read(int which) {
    const NodeId node = dot_.operands[which];
    const TensorType& type = graph_[node].type;
    const auto [extent, index] = operand_space(type.shape, operand_dimensions(graph_, dot_, which));
    side_.extent = extent;
    if (side_.extent[Column] == 0) {
      side_.operand.data = {planner_.add_buffer(false, 0, graph_[node].name), type.dtype};
      return side_;
    }
    Dequantization parts = multiplies_bytes() ? Dequantization{walker_.peel({node, index}), DType::S8}
                                              : take_apart(walker_, {node, index}, side_.extent);
    if (which == 0 && grouping_of(dot_) == ir::Grouped::Contiguous) {
      if (auto gathered = read_gathered(planner_, walker_, parts, side_.extent)) return *std::move(gathered);
    }
    const std::optional<plan::Access> biased_zero = read_biased_zero(parts);
    side_.operand = {.data = parts.fields ? read_fields(*parts.fields) : read_data(parts.data, parts.dtype),
                     .scale = read_pieces(parts.scales, true),
                     .zero = biased_zero ? biased_zero : read_pieces(parts.zeros, false),
                     .offset = read_pieces(parts.offsets, false),
                     .constant_zero = parts.constant_zero,
                     .table = parts.fields ? read_table(*parts.fields) : std::nullopt};
    side_.factors = parts.factors;
    side_.is_constant = planner_.traits[parts.data.node].is_constant;
    return side_;
  }

 private:
  // Integers reach the tensor cores only as plain s8 on both sides, so those are left whole.
  bool multiplies_bytes() const {
    return !ir::is_float(dot_.type.dtype) && std::ranges::all_of(std::array{0, 1}, [&](int which) {
      const Shape& shape = graph_[dot_.operands[which]].type.shape;
      const auto [extent, index] = operand_space(shape, operand_dimensions(graph_, dot_, which));
      return graph_[Walker(planner_).peel({dot_.operands[which], index}).node].type.dtype == DType::S8;
    });
  }

  plan::Access read_data(const Piece& piece, DType dtype) {
    const std::string note = format("{} is written out for {}: a matmul applies only scales and zero points itself.",
                                    graph_[piece.node].name, dot_.name);
    return planner_.read_operand(piece.node, dtype, piece.index, side_.extent, note);
  }

  plan::Access read_fields(const Fields& fields) {
    const plan::Access words = read_data(fields.word, graph_[fields.word.node].type.dtype);
    const Index offset =
        to_index(words, side_.extent) * (bits_of(words.dtype) / bits_of(fields.dtype)) + fields.position;
    return to_access(words.buffer, fields.dtype, offset);
  }

  std::optional<plan::Access> read_table(const Fields& fields) {
    if (!fields.table) return std::nullopt;
    if (const auto* numbers = std::get_if<std::vector<double>>(&*fields.table)) {
      const auto tensor = std::make_shared<const Tensor>(TensorType{DType::F32, {plan::kTableSize}}, *numbers);
      return plan::Access{planner_.add_literal(tensor, dot_.name + ".table")};
    }
    const NodeId node = std::get<NodeId>(*fields.table);
    const Index each = Index::variable(Column, plan::kTableSize);
    auto found =
        planner_.find(node, each, [](const plan::Access& access, int64_t) { return access.stride(Column) == 1; });
    const std::string note =
        format("{} is written out for {}, which looks codes up in it.", graph_[node].name, dot_.name);
    plan::Access table = found ? *std::move(found) : planner_.write_out(node, note).access(each).value();
    table.terms.clear();
    return table;
  }

  // GPTQ files hold each zero point less one, and the kernels can add that back themselves.
  std::optional<plan::Access> read_biased_zero(Dequantization& parts) {
    if (parts.zeros.size() != 1 || parts.zeros[0].is_inverse || parts.constant_zero != 0) return std::nullopt;
    Walker trial(planner_);
    const bool is_converted = graph_[parts.zeros[0].node].op == Op::Convert;
    const Piece sum = is_converted ? trial.operand(parts.zeros[0], 0) : parts.zeros[0];
    if (graph_[sum.node].op != Op::Add) return std::nullopt;
    for (const int which : {0, 1}) {
      if (trial.uniform(trial.operand(sum, which)) != 1) continue;
      const auto fields = match_fields(trial, trial.operand(sum, 1 - which));
      if (!fields || fields->zero != 0 || !fields->are_integers() || !ir::is_unsigned(fields->dtype)) continue;
      const Range sums = fields->range() - Range{-1, -1};
      const auto holds_sums = [&](const Piece& piece) {
        return range_of(graph_[piece.node].type.dtype).contains(sums);
      };
      if (!holds_sums(sum) || !holds_sums(parts.zeros[0])) continue;
      walker_.passed.merge(trial.passed);
      parts.constant_zero = 1;
      return read_fields(*fields);
    }
    return std::nullopt;
  }

  // A matmul converts what it reads. Reading a parameter in its own type spares a step, and a packed one can then be
  // unpacked. That skips at most a rounding to 16 bits.
  Piece before_conversion(const Piece& piece, bool is_scale) {
    const DType to = graph_[piece.node].type.dtype;
    if (graph_[piece.node].op != Op::Convert || !(ir::is_half(to) || to == DType::F32)) return piece;
    const Piece source = Walker(planner_).operand(piece, 0);
    const DType from = graph_[source.node].type.dtype;
    const bool is_readable = ir::is_float(from) ? holds(DType::F32, from) : !is_scale && dot_.type.dtype != DType::F64;
    return graph_[source.node].op == Op::Parameter && is_readable ? walker_.operand(piece, 0) : piece;
  }

  std::optional<plan::Access> read_in_place(Piece piece, bool is_scale) {
    const bool needs_every_bit =
        dot_.type.dtype == DType::F64 || dot_.get<ir::DotAttributes>().precision == Precision::Highest;
    const auto fields = match_fields(walker_, piece);
    if (fields && fields->zero == 0 && !fields->table && (fields->is_exact || !needs_every_bit))
      return read_fields(*fields);
    piece = before_conversion(piece, is_scale);
    const bool is_given = graph_[piece.node].op == Op::Constant;
    if (planner_.traits[piece.node].is_broadcast && !is_given) return std::nullopt;
    const std::string note =
        format("{} is written out for {}, which scales by it.", graph_[piece.node].name, dot_.name);
    return planner_.read(piece.node, /*is_prepare=*/false, note).access(piece.index);
  }

  std::optional<plan::Access> read_pieces(const std::vector<Piece>& pieces, bool is_product) {
    if (pieces.empty()) return std::nullopt;
    if (pieces.size() == 1 && !pieces[0].is_inverse && pieces[0].node != kMinusOne) {
      const auto access = read_in_place(pieces[0], is_product);
      // Block scales that all lie in one place, as under a stride of 0, would look like a factor of the epilogue.
      const bool has_blocks = is_product && pieces[0].index.blocks()[Column] != 0;
      if (access && (!has_blocks || access->block(Column) != 0)) return access;
    }
    Table table{pieces, is_product};
    DType dtype = DType::S32;
    bool varies = false;
    for (const Piece& piece : pieces) {
      const Point blocks = walker_.blocks(piece);
      for (const Axis axis : plan::kAxes) table.blocks[axis] = std::gcd(table.blocks[axis], blocks[axis]);
      const DType own = piece.node == kMinusOne ? DType::F32 : graph_[piece.node].type.dtype;
      if (is_product || ir::is_float(dot_.type.dtype)) dtype = ir::promote(dtype, own, DType::F32);
      if (piece.node == kMinusOne) continue;
      varies = varies || planner_.traits[piece.node].varies;
      table.is_constant = table.is_constant || planner_.traits[piece.node].is_constant;
    }
    table.is_constant = table.is_constant && !varies;
    if (dot_.type.dtype == DType::F64) dtype = DType::F64;
    table.counts = count_blocks(side_.extent, table.blocks);
    Index offset;
    for (const Axis axis : plan::kAxes) {
      offset = offset * table.counts[axis];
      if (table.blocks[axis] != 0) offset = offset + divide(frame_of(side_.extent)[axis], table.blocks[axis]).quotient;
    }
    const plan::BufferId buffer = planner_.add_buffer(table.is_constant, ir::bytes_of(dtype, offset.most() + 1),
                                                      format("{}.{}", dot_.name, is_product ? "scales" : "offsets"));
    table.access = to_access(buffer, dtype, offset);
    return side_.tables.emplace_back(std::move(table)).access;
  }

  Planner& planner_;
  const ir::Graph& graph_;
  Walker& walker_;
  const ir::Node& dot_;
  Side side_;
};

}  // namespace

Side read_side(Planner& planner, Walker& walker, const ir::Node& dot, int side) {
  return SideReader(planner, walker, dot).read(side);
}

void add_table_step(Planner& planner, const Table& table, const ir::Node& dot) {
  const DType dtype = table.access.dtype;
  plan::Map map{table.counts[Batch] * table.counts[Row], table.counts[Column]};
  const Frame point = frame_of(map.extent());
  const auto [batch, row] = divide(point[Row], table.counts[Row]);
  const Frame corner{batch * table.blocks[Batch], row * table.blocks[Row], point[Column] * table.blocks[Column]};

  Lowering lowering(planner, table.is_constant);
  Builder& builder = lowering.builder;
  std::optional<ValueId> total;
  for (const Piece& piece : table.pieces) {
    const ValueId next = lower_piece(lowering, piece, corner, dtype);
    const Op op =
        table.is_product ? (piece.is_inverse ? Op::Divide : Op::Multiply) : (piece.is_inverse ? Op::Subtract : Op::Add);
    if (!total && piece.is_inverse) total = builder.constant(dtype, table.is_product ? 1.0 : 0.0);
    total = total ? builder.apply(op, {*total, next}) : next;
  }
  builder.store(total.value(), to_access(table.access.buffer, dtype, point[Row] * map.columns + point[Column]));
  map.body = builder.finish();
  const std::string note = format("The {} of {} are computed first, one for each block.",
                                  table.is_product ? "scales" : "zero points or offsets", dot.name);
  planner.add_step({.work = std::move(map), .notes = {note}}, table.is_constant, lowering.computed);
}

ValueId lower_piece(Lowering& lowering, const Piece& piece, const Frame& frame, DType dtype) {
  if (piece.node == kMinusOne) return lowering.builder.constant(dtype, -1.0);
  return lowering.builder.cast(lowering.value(piece.node, substitute(piece.index, frame, lowering.namer())), dtype);
}

}  // namespace fusemm::passes
