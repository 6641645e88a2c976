#pragma once

#include "plan/plan.h"

// Each calls `visit(Access&)` for all that a step reads and writes, in the order in which its parts run.
namespace fusemm::plan {

template <class Visit>
void for_each_access(Expression& expression, const Visit& visit) {
  for (Value& value : expression.values) {
    if (value.kind == Value::Kind::Load) visit(value.access);
  }
  for (Store& store : expression.stores) visit(store.access);
}

template <class Visit>
void for_each_access(Map& map, const Visit& visit) {
  for_each_access(map.body, visit);
}

template <class Visit>
void for_each_access(Matmul& matmul, const Visit& visit) {
  if (matmul.prologue) for_each_access(*matmul.prologue, visit);
  for_each_part(matmul.a, visit);
  for_each_part(matmul.b, visit);
  if (matmul.paired_b) for_each_part(*matmul.paired_b, visit);
  if (matmul.expert_rows) visit(matmul.expert_rows->counts);
  if (matmul.a_rows) visit(matmul.a_rows->rows);
  for_each_access(matmul.epilogue, visit);
  if (matmul.combine) for_each_access(*matmul.combine, visit);
}

template <class Visit>
void for_each_access(TopK& top_k, const Visit& visit) {
  visit(top_k.scores);
  visit(top_k.indices);
}

template <class Visit>
void for_each_access(Sort& sort, const Visit& visit) {
  visit(sort.indices);
  visit(sort.tables);
}

template <class Visit>
void for_each_access(Route& route, const Visit& visit) {
  for_each_stage(route, [&](auto& stage) { for_each_access(stage, visit); });
}

template <class Visit>
void for_each_access(Attention& attention, const Visit& visit) {
  for (Access* access : {&attention.query, &attention.keys, &attention.values}) visit(*access);
  for (auto* indices : {&attention.lengths, &attention.starts, &attention.page_table, &attention.query_starts}) {
    if (*indices) visit(**indices);
  }
  for (Access& factor : attention.score_factors) visit(factor);
  for_each_access(attention.epilogue, visit);
}

template <class Visit>
void for_each_access(Step& step, const Visit& visit) {
  std::visit([&](auto& work) { for_each_access(work, visit); }, step.work);
}

}  // namespace fusemm::plan
