#include "plan/features.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <set>

#include "plan/algebra.h"
#include "plan/visit.h"
#include "support/text.h"

namespace fusemm::plan {
namespace {

Operand without_addresses(Operand operand) {
  for_each_part(operand, [](Access& part) { part.base = part.buffer = 0; });
  return operand;
}

bool touches(const Expression& expression, BufferId id) {
  const auto reads = [&](const Value& value) { return value.kind == Value::Kind::Load && value.access.buffer == id; };
  const auto writes = [&](const Store& store) { return store.access.buffer == id; };
  return std::ranges::any_of(expression.values, reads) || std::ranges::any_of(expression.stores, writes);
}

bool reads_own_column(const Map& map, const Value& load, const Store& store) {
  const Access &read = load.access, &written = store.access;
  if (store.shift || store.block != 0 || read.dtype != written.dtype) return false;
  if (read.stride(Column) != 1 || written.stride(Column) != 1) return false;
  // A lone row has no pitch, and nothing can move a load to another.
  if (written.stride(Row) == 0) return read == written && load.operands.empty();
  const int64_t pitch = written.stride(Row).value_or(0);
  const auto keeps_column = [&](const Term& term) { return term.axis == Column || term.stride % pitch == 0; };
  return pitch >= map.columns && (read.base - written.base) % pitch == 0 &&
         std::ranges::all_of(read.terms, keeps_column) &&
         (load.operands.empty() || known_factor(map.body, load.operands[0], pitch) == pitch);
}

struct Outputs {
  std::vector<Access> all;

  void operator()(const Expression& expression) {
    for (const Store& store : expression.stores) all.push_back(store.access);
  }
  void operator()(const Map& map) { (*this)(map.body); }
  void operator()(const Matmul& matmul) {
    if (matmul.prologue) (*this)(*matmul.prologue);
    (*this)(matmul.epilogue);
    if (matmul.combine) (*this)(*matmul.combine);
  }
  void operator()(const Attention& attention) { (*this)(attention.epilogue); }
  void operator()(const TopK& top_k) { all.push_back(top_k.indices); }
  void operator()(const Sort& sort) { all.push_back(sort.tables); }
  void operator()(const Route& route) {
    for_each_stage(route, [&](const auto& stage) { (*this)(stage); });
  }
};

}  // namespace

int64_t reduced_block(const Expression& expression) {
  int64_t block = 0;
  for (const Value& value : expression.values) {
    if (value.block != 0) block = std::lcm(std::max<int64_t>(block, 1), value.block);
  }
  return block;
}

int64_t reach_over(int64_t columns) {
  return std::max(static_cast<int64_t>(std::bit_ceil<std::uint64_t>(columns)), kShortestReach);
}

int64_t reach_of(const Expression& epilogue) {
  int64_t reach = reduced_block(epilogue);
  for (const Value& value : epilogue.values) reach = std::max(reach, value.move.mask + 1);
  for (const Store& store : epilogue.stores) reach = std::max(reach, store.block);
  if (reach <= 1 && !rearranges(epilogue)) return 0;
  return reach_over(reach);
}

bool rearranges(const Expression& epilogue) {
  return std::ranges::any_of(epilogue.values, [](const Value& value) { return value.move.mask != 0; }) ||
         std::ranges::any_of(epilogue.stores, [](const Store& store) { return store.shift || store.section; });
}

std::vector<bool> blockwise_values(const Expression& expression) {
  const std::vector<Axes> variation = expression.variation();
  std::vector<bool> blockwise;
  const auto is_blockwise = [&](ValueId id) -> bool { return blockwise[id]; };
  const auto is_steady = [&](ValueId id) { return blockwise[id] || (variation[id] & bit(Column)) == 0; };
  for (const Value& value : expression.values) {
    blockwise.push_back(value.block != 0 ||
                        (value.kind == Value::Kind::Pointwise && std::ranges::any_of(value.operands, is_blockwise) &&
                         std::ranges::all_of(value.operands, is_steady)));
  }
  return blockwise;
}

bool is_local(const Map& map) {
  const auto spans_rows = [](const Value& value) {
    return value.kind == Value::Kind::Reduce && value.axes != bit(Column);
  };
  return std::ranges::none_of(map.body.values, spans_rows) &&
         std::ranges::none_of(map.body.stores, [](const Store& store) { return store.shift.has_value(); });
}

bool can_precede(const Map& map, const Matmul& matmul) {
  const auto is_for_tokens = [&](const Store& store) {
    // The first tile is found, and its loads are issued, while the prologue runs.
    bool is_early = false;
    const auto check = [&](const Access& part) { is_early = is_early || part.buffer == store.access.buffer; };
    for_each_part(matmul.b, check);
    if (matmul.paired_b) for_each_part(*matmul.paired_b, check);
    if (matmul.expert_rows) check(matmul.expert_rows->counts);
    return !is_early;
  };
  // One block may be in the epilogue while another is still in the prologue.
  const auto is_apart = [&](const Store& store) { return !touches(map.body, store.access.buffer); };
  return (matmul.shares_rows() || (matmul.batch == 1 && !matmul.expert_rows)) && !matmul.a_rows && matmul.m > 0 &&
         map.rows % matmul.m == 0 && is_local(map) && std::ranges::all_of(matmul.epilogue.stores, is_apart) &&
         (!matmul.combine || std::ranges::all_of(matmul.combine->body.stores, is_apart)) &&
         std::ranges::all_of(map.body.stores, is_for_tokens);
}

bool can_combine(const Map& map, const Matmul& matmul) {
  const auto can_run_by_columns = [&](const Value& value) {
    if (value.kind == Value::Kind::Reduce) return value.block != 0;
    return value.kind != Value::Kind::Load || std::ranges::all_of(matmul.epilogue.stores, [&](const Store& store) {
             return store.access.buffer != value.access.buffer || reads_own_column(map, value, store);
           });
  };
  // One block may combine its columns while another still multiplies.
  std::set<BufferId> used;
  Matmul rest = matmul;
  rest.combine.reset();
  for_each_access(rest, [&](const Access& access) { used.insert(access.buffer); });
  const auto is_apart = [&](const Store& store) { return !used.contains(store.access.buffer); };
  return matmul.shares_rows() && map.columns == matmul.n && is_local(map) &&
         std::ranges::all_of(map.body.values, can_run_by_columns) && std::ranges::all_of(map.body.stores, is_apart);
}

std::vector<Access> outputs_of(const Step& step) {
  Outputs outputs;
  std::visit(outputs, step.work);
  return std::move(outputs.all);
}

bool are_alike(const Operand& first, const Operand& second) {
  return without_addresses(first) == without_addresses(second);
}

std::optional<std::string> beyond_plain_epilogue(const Matmul& matmul, std::string_view backend) {
  if (matmul.paired_b) return format("{} computes one matmul at a time, and a gated step has two", backend);
  if (reduced_block(matmul.epilogue) != 0)
    return format("{} takes no maximum or sum over blocks of its result", backend);
  if (rearranges(matmul.epilogue)) return format("{} writes each result where it is computed", backend);
  if (matmul.prologue) return format("{} has no prologue", backend);
  if (matmul.combine) return format("{} does not combine rows", backend);
  return std::nullopt;
}

}  // namespace fusemm::plan
