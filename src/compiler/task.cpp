#include "compiler/task.h"

#include <bit>
#include <type_traits>
#include <unordered_map>

#include "plan/features.h"
#include "plan/visit.h"

namespace fusemm::compiler {
namespace {

// Structured bindings make a field that is added to the plan, and forgotten here, fail to compile.
class IdentityWriter {
 public:
  template <class... Fields>
  void write(const Fields&... fields) {
    (add(fields), ...);
  }

  std::string bytes;

 private:
  template <class T>
    requires std::is_scalar_v<T>
  void add(T scalar) {
    bytes.append(std::bit_cast<std::array<char, sizeof(T)>>(scalar).data(), sizeof(T));
  }
  template <class T>
  void add(const std::vector<T>& items) {
    add(items.size());
    for (const T& item : items) add(item);
  }
  template <class T>
  void add(const std::optional<T>& item) {
    add(item.has_value());
    if (item) add(*item);
  }
  template <class... T>
  void add(const std::variant<T...>& variant) {
    std::visit([&](const auto& item) { this->write(variant.index(), item); }, variant);
  }

  void add(const plan::Buffer& buffer) { write(buffer.role, buffer.bytes, buffer.alignment); }
  void add(const plan::Term& term) {
    const auto& [axis, stride, divisor, modulus] = term;
    write(axis, stride, divisor, modulus);
  }
  void add(const plan::Access& access) {
    const auto& [buffer, dtype, base, terms] = access;
    write(buffer, dtype, base, terms);
  }
  void add(const plan::Value& value) {
    const auto& [kind, dtype, op, operands, constant, access, axes, accumulator, block, move] = value;
    write(kind, dtype, op, operands, constant, access, axes, accumulator, block, move.mask, move.bits);
  }
  void add(const plan::Section& section) { write(section.begin, section.end); }
  void add(const plan::Store& store) {
    const auto& [value, access, axes, shift, block, mask, section] = store;
    write(value, access, axes, shift, block, mask, section);
  }
  void add(const plan::Expression& expression) {
    const auto& [values, stores] = expression;
    write(values, stores);
  }
  void add(const plan::Operand& operand) {
    const auto& [data, scale, zero, offset, constant_zero, table] = operand;
    write(data, scale, zero, offset, constant_zero, table);
  }
  void add(const plan::Matmul& matmul) {
    const auto& [batch, m, n, k, a, b, compute, accumulator, precision, epilogue, paired_b, expert_rows, prologue,
                 a_rows, combine] = matmul;
    write(batch, m, n, k, a, b, compute, accumulator, precision, epilogue, paired_b, expert_rows, prologue, a_rows,
          combine);
  }
  void add(const plan::RowGather& gather) {
    const auto& [rows, height] = gather;
    write(rows, height);
  }
  void add(const plan::TopK& top_k) {
    const auto& [rows, columns, k, scores, indices] = top_k;
    write(rows, columns, k, scores, indices);
  }
  void add(const plan::Sort& sort) {
    const auto& [tokens, k, experts, indices, tables] = sort;
    write(tokens, k, experts, indices, tables);
  }
  void add(const plan::Route& route) {
    const auto& [stages, beside] = route;
    write(stages, beside);
  }
  void add(const plan::ExpertRows& expert_rows) {
    const auto& [counts, masked] = expert_rows;
    write(counts, masked);
  }
  void add(const ir::AttentionSizes& sizes) {
    const auto& [requests, tokens, kv_heads, group, qk_size, v_size, pages, page_size, pages_per_request, packed] =
        sizes;
    write(requests, tokens, kv_heads, group, qk_size, v_size, pages, page_size, pages_per_request, packed);
  }
  void add(const plan::Attention& a) {
    ir::for_each_param(a.params, [&](std::string_view /*name*/, auto field) { this->add(field); });
    write(static_cast<const ir::AttentionSizes&>(a), a.query, a.keys, a.values, a.lengths, a.starts, a.page_table,
          a.query_starts, a.score_factors, a.epilogue);
  }
  void add(const plan::Map& map) {
    const auto& [rows, columns, body] = map;
    write(rows, columns, body);
  }
};

}  // namespace

const plan::Expression& Task::expression() const {
  if (attention() != nullptr) return attention()->epilogue;
  return matmul() != nullptr ? matmul()->epilogue : std::get<plan::Map>(step.work).body;
}

std::vector<plan::Access> Task::outputs() const {
  if (!has_expression()) return plan::outputs_of(step);
  std::vector<plan::Access> outputs;
  for (const plan::Store& store : expression().stores) {
    if (!store.mask) outputs.push_back(store.access);
  }
  if (matmul() != nullptr && matmul()->combine) {
    for (const plan::Store& store : matmul()->combine->body.stores) outputs.push_back(store.access);
  }
  return outputs;
}

int64_t Task::k() const {
  if (attention() != nullptr) return attention()->qk_size;
  return matmul() != nullptr ? matmul()->k : 0;
}

std::string Task::kind() const {
  if (attention() != nullptr) return "attention";
  if (route() != nullptr) return "route";
  return matmul() != nullptr ? "matmul" : "map";
}

plan::Point Task::extent() const {
  return std::visit([](const auto& work) { return work.extent(); }, step.work);
}

std::string Task::identity() const {
  IdentityWriter writer;
  writer.write(step.work, buffers);
  return std::move(writer.bytes);
}

Task isolate(const plan::Step& step, const plan::Plan& plan, std::vector<plan::BufferId>& ids) {
  Task task{.step = {.work = step.work}};
  std::unordered_map<plan::BufferId, plan::BufferId> local_ids;
  ids.clear();
  const auto renumber = [&](plan::Access& access) {
    const auto [entry, is_new] = local_ids.try_emplace(access.buffer, static_cast<plan::BufferId>(ids.size()));
    if (is_new) {
      const plan::Buffer& buffer = plan.buffers[access.buffer];
      ids.push_back(access.buffer);
      task.buffers.push_back({.role = buffer.role, .bytes = buffer.bytes, .alignment = buffer.alignment});
    }
    access.buffer = entry->second;
  };
  plan::for_each_access(task.step, renumber);
  return task;
}

}  // namespace fusemm::compiler
