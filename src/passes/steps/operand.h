#pragma once

#include "passes/steps/dequantization.h"
#include "passes/steps/lowering.h"

namespace fusemm::passes {

/// A scale, zero point or offset that is not a plain load, to be computed at its own size before the matmul.
struct Table {
  std::vector<Piece> pieces;
  bool is_product = false;
  bool is_constant = false;
  Point blocks{}, counts{};
  plan::Access access;
};

/// One side of a matmul.
struct Side {
  plan::Operand operand;
  Point extent{};
  /// What the epilogue must multiply by.
  std::vector<Piece> factors;
  std::vector<Table> tables;
  bool is_constant = false;
  std::optional<plan::RowGather> rows;
};

/// Finds one operand of `dot` in memory, or has it put there.
Side read_side(Planner& planner, Walker& walker, const ir::Node& dot, int side);

void add_table_step(Planner& planner, const Table& table, const ir::Node& dot);

ValueId lower_piece(Lowering& lowering, const Piece& piece, const Frame& frame, DType dtype);

}  // namespace fusemm::passes
