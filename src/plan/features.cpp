#include "plan/features.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "support/text.h"

namespace fusemm::plan {
namespace {

Operand without_addresses(Operand operand) {
  for_each_part(operand, [](Access& part) { part.base = part.buffer = 0; });
  return operand;
}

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

bool can_precede(const Map& map, const Matmul& matmul) {
  const auto is_local = [](const Value& value) {
    return value.kind != Value::Kind::Reduce || value.axes == bit(Column);
  };
  const auto is_for_tokens = [&](const Store& store) {
    bool is_weight = false;
    const auto check = [&](const Access& part) { is_weight = is_weight || part.buffer == store.access.buffer; };
    for_each_part(matmul.b, check);
    if (matmul.paired_b) for_each_part(*matmul.paired_b, check);
    return !is_weight && !store.shift;
  };
  // One block may be in the epilogue while another is still in the prologue.
  const auto is_apart = [&](const Store& store) {
    const BufferId id = store.access.buffer;
    const auto reads = [&](const Value& value) { return value.kind == Value::Kind::Load && value.access.buffer == id; };
    const auto writes = [&](const Store& other) { return other.access.buffer == id; };
    return std::ranges::none_of(map.body.values, reads) && std::ranges::none_of(map.body.stores, writes);
  };
  return matmul.batch == 1 && !matmul.expert_rows && matmul.m > 0 && map.rows % matmul.m == 0 &&
         std::ranges::all_of(matmul.epilogue.stores, is_apart) && std::ranges::all_of(map.body.values, is_local) &&
         std::ranges::all_of(map.body.stores, is_for_tokens);
}

std::vector<Access> outputs_of(const Step& step) {
  std::vector<Access> outputs;
  const auto add = [&](const Expression& expression) {
    for (const Store& store : expression.stores) outputs.push_back(store.access);
  };
  if (const auto* matmul = std::get_if<Matmul>(&step.work)) {
    if (matmul->prologue) add(matmul->prologue->body);
    add(matmul->epilogue);
  } else if (const auto* attention = std::get_if<Attention>(&step.work)) {
    outputs.push_back(attention->result);
    if (attention->log_sum_exp) outputs.push_back(*attention->log_sum_exp);
  } else {
    add(std::get<Map>(step.work).body);
  }
  return outputs;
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
  return std::nullopt;
}

}  // namespace fusemm::plan
