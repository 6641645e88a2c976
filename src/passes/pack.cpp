// Everything that changes where data lies for the sake of a kernel, after fusion has decided what each step computes.

#include <algorithm>
#include <map>
#include <utility>

#include "passes/builder.h"
#include "passes/steps.h"
#include "support/text.h"

namespace fusemm::passes {
namespace {

using plan::Access;
using plan::BufferId;
using Role = plan::Buffer::Role;

// The multiply-adds above which transposing int8 for the tuned kernels repays its step.
constexpr double kLargeProduct = 1 << 28;

template <class Visit>
void for_each_access(plan::Step& step, Visit visit) {
  auto* matmul = std::get_if<plan::Matmul>(&step.work);
  if (matmul != nullptr) {
    for (plan::Operand* operand : {&matmul->a, &matmul->b}) {
      visit(operand->data);
      for (auto* access : {&operand->scale, &operand->zero, &operand->offset}) {
        if (*access) visit(**access);
      }
    }
  }
  plan::Expression& expression = matmul != nullptr ? matmul->epilogue : std::get<plan::Map>(step.work).body;
  for (plan::Value& value : expression.values) {
    if (value.kind == plan::Value::Kind::Load) visit(value.access);
  }
  for (plan::Store& store : expression.stores) visit(store.access);
}

// A map that copies each point of `extent` from one access to another. Batches become rows.
plan::Map copying(const Access& from, const Access& to, const Point& extent) {
  plan::Map map{extent[Batch] * extent[Row], extent[Column]};
  const Frame point = frame_of(map.extent());
  const auto [batch, row] = divide(point[Row], extent[Row]);
  const Frame frame{batch, row, point[Column]};
  Builder builder;
  const Index source = substitute(to_index(from, extent), frame, builder.namer());
  builder.store(builder.load(from.buffer, from.dtype, source),
                to_access(to.buffer, to.dtype, substitute(to_index(to, extent), frame)));
  map.body = builder.finish();
  return map;
}

// The extent without the axes along which an access only repeats.
Point distinct_extent(const Access& access, Point extent) {
  for (const Axis axis : plan::kAxes) {
    if ((access.axes() & bit(axis)) == 0) extent[axis] = 1;
  }
  return extent;
}

// Rows that are contiguous along the depth and start at multiples of 16 bytes.
Index k_major(DType dtype, const Point& extent) {
  const auto [batch, row, depth] = frame_of(extent);
  return (batch * extent[Row] + row) * padded_row(dtype, extent[Column]) + depth;
}

class Packer {
 public:
  Packer(plan::Plan& plan, const FuseOptions& options)
      : plan_(plan), target_(options.target), constants_(options.constants.begin(), options.constants.end()) {}

  void run() {
    std::vector<plan::Step> steps = std::exchange(plan_.steps, {});
    for (plan::Step& step : steps) {
      if (auto* matmul = std::get_if<plan::Matmul>(&step.work); matmul != nullptr && matmul->k > 0) {
        arrange(*matmul, matmul->a, matmul->m);
        arrange(*matmul, matmul->b, matmul->n);
      }
      plan_.steps.push_back(std::move(step));
    }
    copy_other_constants();
    order_buffers();
  }

 private:
  struct Copy {
    Access from;
    Point extent;
    Access to;
  };

  bool is_constant(BufferId buffer) const { return constants_.contains(buffer); }

  void arrange(const plan::Matmul& matmul, plan::Operand& operand, int64_t rows) {
    const Point extent{matmul.batch, rows, matmul.k};
    if (is_constant(operand.data.buffer) || plan_.buffers[operand.data.buffer].role == Role::Packed) {
      pack_weight(operand, extent);
    } else if (needs_transposing(matmul, operand.data)) {
      operand.data = copy_k_major(operand.data, extent, Role::Temporary);
    }
  }

  // The layout of a constant operand is decided here. Whatever of it stays on a parameter is then copied as it lies.
  void pack_weight(plan::Operand& operand, const Point& extent) {
    const Access& data = operand.data;
    const bool is_ready =
        !is_constant(data.buffer) && to_index(data, extent) == k_major(data.dtype, distinct_extent(data, extent));
    if (!is_ready) operand.data = copy_k_major(data, extent, Role::Packed);
  }

  // Hopper's 8-bit tensor cores read only K-major operands.
  bool needs_transposing(const plan::Matmul& matmul, const Access& data) const {
    if (!target_.is_hopper() || matmul.k % 16 != 0 || data.stride(Column) == 1) return false;
    if (matmul.compute == DType::E4M3) return ir::is_fp8(data.dtype);
    const double size = static_cast<double>(matmul.batch * matmul.m * matmul.n) * static_cast<double>(matmul.k);
    return matmul.compute == DType::S8 && size > kLargeProduct;
  }

  BufferId add_buffer(Role role, int64_t bytes, BufferId source) {
    std::string name = plan_.buffers[source].name;
    plan_.buffers.push_back({.role = role, .bytes = bytes, .name = std::move(name)});
    return static_cast<BufferId>(plan_.buffers.size()) - 1;
  }

  Access copy_k_major(const Access& from, Point extent, Role role) {
    extent = distinct_extent(from, extent);
    std::vector<Copy>& copies = copies_[from.buffer];
    for (const Copy& copy : copies) {
      if (copy.from == from && copy.extent == extent) return copy.to;
    }
    const int64_t elements = extent[Batch] * extent[Row] * padded_row(from.dtype, extent[Column]);
    const BufferId buffer = add_buffer(role, ir::bytes_of(from.dtype, elements), from.buffer);
    Access to = to_access(buffer, from.dtype, k_major(from.dtype, extent));
    const std::string& name = plan_.buffers[buffer].name;
    if (role == Role::Packed) {
      plan_.prepare.push_back({copying(from, to, extent), {}, {format("{} is packed K-major.", name)}});
    } else {
      plan_.steps.push_back({copying(from, to, extent),
                             {},
                             {format("{} is transposed on every run, as the tensor cores read 8-bit operands K-major. "
                                     "Store it that way, or make it a constant.",
                                     name)}});
    }
    copies.push_back({from, extent, to});
    return to;
  }

  void copy_other_constants() {
    std::map<BufferId, BufferId> copies;
    for (plan::Step& step : plan_.steps) {
      for_each_access(step, [&](const Access& access) {
        if (is_constant(access.buffer)) copies[access.buffer];
      });
    }
    for (auto& [from, to] : copies) {
      const Point extent{1, 1, plan_.buffers[from].bytes};
      to = add_buffer(Role::Packed, extent[Column], from);
      const Index byte = frame_of(extent)[Column];
      plan_.prepare.push_back({copying(to_access(from, DType::U8, byte), to_access(to, DType::U8, byte), extent),
                               {},
                               {format("{} is copied, so that the caller may free it.", plan_.buffers[from].name)}});
    }
    for (plan::Step& step : plan_.steps) {
      for_each_access(step, [&](Access& access) {
        if (is_constant(access.buffer)) access.buffer = copies.at(access.buffer);
      });
    }
  }

  // By first use, so that the prepare steps name the same buffers whatever the run steps need.
  void order_buffers() {
    std::vector<plan::Buffer> old = std::exchange(plan_.buffers, {});
    std::vector<BufferId> renamed(old.size(), -1);
    const auto keep = [&](BufferId id) {
      if (renamed[id] < 0) {
        renamed[id] = static_cast<BufferId>(plan_.buffers.size());
        plan_.buffers.push_back(old[id]);
      }
      return renamed[id];
    };
    for (BufferId id = 0; id < std::ssize(old); ++id) {
      if (old[id].role == Role::Parameter || old[id].role == Role::Result) keep(id);
    }
    for (auto* steps : {&plan_.prepare, &plan_.steps}) {
      for (plan::Step& step : *steps) {
        for_each_access(step, [&](Access& access) { access.buffer = keep(access.buffer); });
      }
    }
  }

  plan::Plan& plan_;
  const plan::Target& target_;
  std::set<BufferId> constants_;  // A parameter's index is also its buffer's.
  std::map<BufferId, std::vector<Copy>> copies_;
};

}  // namespace

void pack(plan::Plan& plan, const FuseOptions& options) { Packer(plan, options).run(); }

}  // namespace fusemm::passes
