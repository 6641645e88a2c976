#include "passes/packing/pack.h"

// Everything that changes where data lies for the sake of a kernel, after fusion has decided what each step computes.

#include <map>
#include <set>
#include <utility>

#include "passes/packing/layouts.h"
#include "plan/footprint.h"
#include "plan/visit.h"
#include "support/text.h"

namespace fusemm::passes {
namespace {

using plan::Access;
using plan::BufferId;
using Role = plan::Buffer::Role;

class Packer {
 public:
  Packer(plan::Plan& plan, const FuseOptions& options)
      : plan_(plan), options_(options), constants_(options.constants.begin(), options.constants.end()) {}

  void run() {
    std::vector<plan::Step> steps = std::exchange(plan_.steps, {});
    for (plan::Step& step : steps) {
      if (auto* matmul = std::get_if<plan::Matmul>(&step.work); matmul != nullptr && matmul->k > 0) {
        arrange(*matmul, matmul->a, matmul->a_extent()[Row]);
        arrange_weights(*matmul, matmul->b);
        if (matmul->paired_b) arrange_weights(*matmul, *matmul->paired_b);
      }
      plan_.steps.push_back(std::move(step));
    }
    copy_other_constants();
    release_intermediates();
    order_buffers();
  }

 private:
  struct Copy {
    Access from;
    Point extent;
    Access to;
  };

  bool is_constant(BufferId buffer) const { return constants_.contains(buffer); }
  bool is_weight(BufferId buffer) const { return is_constant(buffer) || plan_.buffers[buffer].role == Role::Packed; }

  void arrange(const plan::Matmul& matmul, plan::Operand& operand, int64_t rows) {
    Access& data = operand.data;
    const Point extent = plan::restricted({matmul.batch, rows, matmul.k}, data.axes());
    const Arrangement arrangement = k_major(data.dtype, extent);
    const bool packs = is_weight(data.buffer);
    if (packs ? lies_in(data, arrangement) : !needs_transposing(matmul, data)) return;
    const auto make = [&](const Access& to) { return copying(data, to, extent); };
    data = copy(data, extent, arrangement, packs, make,
                packs ? format("is packed {}.", arrangement.name)
                      : "is transposed on every run, as the fast kernels read such an operand K-major. Store it that "
                        "way, or make it a constant.");
  }

  void arrange_weights(const plan::Matmul& matmul, plan::Operand& weights) {
    const plan::WeightUse use = plan::use_of(matmul, weights);
    const Point extent{use.batch, use.n, use.k};
    const bool asks =
        options_.packing && is_weight(weights.data.buffer) && plan::restricted(extent, weights.data.axes()) == extent;
    const std::optional<plan::Packing> packing = asks ? options_.packing(use) : std::nullopt;
    if (!packing) return arrange(matmul, weights, matmul.n);
    rearrange(weights.data, packing->codes, extent);
    if (packing->scale) rearrange(weights.scale.value(), *packing->scale, extent);
    if (packing->zero) rearrange(weights.zero.value(), *packing->zero, extent);
    if (packing->offset) rearrange(weights.offset.value(), *packing->offset, extent);
  }

  void rearrange(Access& part, const Arrangement& arrangement, const Point& extent) {
    const bool is_fixed = is_weight(part.buffer) || plan_.buffers[part.buffer].is_immutable();
    if (!is_fixed || lies_in(part, arrangement)) return;
    const auto make = [&](const Access& to) { return filling(part, to.buffer, arrangement, extent); };
    part = copy(part, extent, arrangement, /*is_prepare=*/true, make, format("is packed {}.", arrangement.name));
  }

  // Whether a run step can use the data where it is. A part of a buffer is copied, so that the whole can go.
  bool lies_in(const Access& data, const Arrangement& arrangement) const {
    const plan::Buffer& buffer = plan_.buffers[data.buffer];
    return !is_constant(data.buffer) && data.base == 0 && data.terms == arrangement.terms &&
           buffer.alignment % 16 == 0 && buffer.bytes == bytes_of(data.dtype, arrangement);
  }

  static int64_t bytes_of(DType dtype, const Arrangement& arrangement) {
    return ir::bytes_of(dtype, arrangement.lines * arrangement.line_length);
  }

  bool needs_transposing(const plan::Matmul& matmul, const Access& data) const {
    if (data.stride(Column) == 1 || matmul.k <= 1 || !options_.transposes) return false;
    // Whether a kernel can read tokens as they lie would depend on their count.
    return (options_.batch_invariant && data == matmul.a.data && !matmul.a_rows) || options_.transposes(matmul, data);
  }

  BufferId add_buffer(Role role, int64_t bytes, BufferId source) {
    std::string name = plan_.buffers[source].name;
    plan_.buffers.push_back({.role = role, .bytes = bytes, .name = std::move(name)});
    return static_cast<BufferId>(plan_.buffers.size()) - 1;
  }

  // Adds the step that `make` gives for a new buffer, unless the same copy has been made before.
  Access copy(const Access& from, const Point& extent, const Arrangement& arrangement, bool is_prepare,
              const std::function<plan::Map(const Access&)>& make, std::string_view note) {
    std::vector<Copy>& copies = copies_[from.buffer];
    for (const Copy& copy : copies) {
      if (copy.from == from && copy.extent == extent && copy.to.terms == arrangement.terms) return copy.to;
    }
    const BufferId buffer =
        add_buffer(is_prepare ? Role::Packed : Role::Temporary, bytes_of(from.dtype, arrangement), from.buffer);
    Access to{buffer, from.dtype, 0, arrangement.terms};
    (is_prepare ? plan_.prepare : plan_.steps)
        .push_back({make(to), {}, {format("{} {}", plan_.buffers[buffer].name, note)}});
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

  // What only later prepare steps read need not outlive them.
  void release_intermediates() {
    std::vector<bool> is_used(plan_.buffers.size());
    for (plan::Step& step : plan_.steps) {
      for_each_access(step, [&](const Access& access) { is_used[access.buffer] = true; });
    }
    for (std::size_t id = 0; id < is_used.size(); ++id) {
      if (plan_.buffers[id].role == Role::Packed && !is_used[id]) plan_.buffers[id].role = Role::Temporary;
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
  const FuseOptions& options_;
  std::set<BufferId> constants_;  // A parameter's index is also its buffer's.
  std::map<BufferId, std::vector<Copy>> copies_;
};

}  // namespace

void pack(plan::Plan& plan, const FuseOptions& options) { Packer(plan, options).run(); }

}  // namespace fusemm::passes
