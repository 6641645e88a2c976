
#include <bit>
#include <numeric>
#include <set>

#include "compiler/records.h"
#include "plan/print.h"
#include "support/text.h"

// A step of one row has no terms along Row. So that it shares its signature with the other token counts, nothing here
// asks whether an access that M indexes varies along Row.

namespace fusemm::compiler {
namespace {

using plan::Access;
using plan::Column;
using plan::Row;

std::string_view order_of(const Access& access) {
  if (access.stride(Column) == 1) return "dense";
  if (access.stride(Row) == 1) return "transposed";
  return access.stride(Column) ? "strided" : "indexed";
}

// A record for unaligned rows names a slow kernel, which must not reach an aligned step of the same sizes.
bool has_aligned_rows(const Access& access, const plan::Buffer& buffer) {
  int64_t step = access.base;
  for (const plan::Term& term : access.terms) {
    if (term.stride != 1) step = std::gcd(step, term.stride);
  }
  return buffer.alignment % 16 == 0 && step % (128 / bits_of(access.dtype)) == 0;
}

std::string view_text(const Access& access, const Task& task) {
  if ((access.axes() & plan::bit(Column)) == 0) return std::string(name_of(access.dtype));
  const plan::Buffer& buffer = task.buffers[access.buffer];
  return format("{}/{}{}{}", name_of(access.dtype), order_of(access),
                has_aligned_rows(access, buffer) ? "" : "/unaligned",
                buffer.role == plan::Buffer::Role::Packed ? "/packed" : "");
}

std::string operand_text(char name, const plan::Operand& operand, const Task& task) {
  std::string text = format(" {}={}", name, view_text(operand.data, task));
  const auto add_part = [&](std::string_view part_name, const std::optional<Access>& part) {
    if (!part) return;
    const std::string rows = name == 'b' ? format("{}x", part->block(Row)) : "";
    text += format(" {}.{}={}/{}{}", name, part_name, name_of(part->dtype), rows, part->block(Column));
  };
  add_part("scale", operand.scale);
  add_part("zero", operand.zero);
  add_part("offset", operand.offset);
  if (operand.constant_zero != 0) text += format(" {}.bias=yes", name);
  if (operand.table) text += format(" {}.table=yes", name);
  return text;
}

std::string groups_text(const plan::Matmul& matmul) {
  if (!matmul.expert_rows) return "";
  if (matmul.expert_rows->masked) return "/masked";
  return format("/contiguous{}{}", matmul.a_rows ? "/gathered" : "", matmul.combine ? "/combined" : "");
}

// Sorted, and without conversions and constants, so that it outlasts changes in how fusion orders and rounds values.
std::string expression_text(const Task& task) {
  std::multiset<std::string> loads;
  std::multiset<std::string> stores;
  std::set<std::string> operations;
  std::set<std::string> reductions;
  for (const plan::Value& value : task.expression().values) {
    if (value.kind == plan::Value::Kind::Load) {
      loads.insert(view_text(value.access, task));
    } else if (value.kind == plan::Value::Kind::Pointwise && value.op != ir::Op::Convert) {
      operations.emplace(ir::name_of(value.op));
    } else if (value.kind == plan::Value::Kind::Reduce) {
      reductions.insert(format("{}/{}{}", ir::name_of(value.op), (value.axes & plan::bit(Column)) != 0 ? "n" : "m",
                               value.block == 0 ? "" : std::to_string(value.block)));
    }
  }
  for (const plan::Store& store : task.expression().stores) {
    stores.insert(store.block == 0 ? view_text(store.access, task) : format("{}/block", name_of(store.access.dtype)));
  }

  const auto field = [](std::string_view name, const auto& items) {
    return items.empty() ? "" : format(" {}={}", name, join(items, ","));
  };
  return field("loads", loads) + field("ops", operations) + field("reductions", reductions) + field("stores", stores);
}

// Caches of about the same length share a record, however many pages the pool has.
std::string attention_text(const plan::Attention& attention) {
  return format(
      "attention tokens={} kv_heads={} group={} head_size={} keys={} page={} query={} cache={}{}{}", attention.tokens,
      attention.kv_heads, attention.group, attention.qk_size, std::bit_ceil<std::uint64_t>(attention.reach()),
      attention.pages_per_request == 1 ? "none" : std::to_string(attention.page_size), name_of(attention.query.dtype),
      name_of(attention.keys.dtype), attention.params.soft_cap == 0 ? "" : " capped=yes",
      attention.v_size == attention.qk_size
          ? ""
          : format(" value_size={}{}", attention.v_size, attention.is_latent() ? " latent=yes" : ""));
}

}  // namespace

std::string signature_of(const Task& task) {
  if (task.attention() != nullptr) return attention_text(*task.attention());
  if (task.route() != nullptr) return format("route n={}", task.extent()[Column]);
  const plan::Matmul* matmul = task.matmul();
  if (matmul == nullptr) return format("map n={}{}", task.extent()[Column], expression_text(task));
  return format("matmul batch={}{} n={} k={}{}{}{} compute={} sum={}/{}{}", matmul->batch, groups_text(*matmul),
                matmul->n, matmul->k, operand_text('a', matmul->a, task), operand_text('b', matmul->b, task),
                matmul->paired_b ? " gated=yes" : "", name_of(matmul->compute), name_of(matmul->accumulator),
                plan::precision_text(matmul->precision), expression_text(task));
}

RecordKey record_key(const Task& task, const plan::Target& target) {
  return {target.gpu, signature_of(task), plan::bucket_of(task.extent()[Row])};
}

}  // namespace fusemm::compiler
