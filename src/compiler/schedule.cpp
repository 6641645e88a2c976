#include "compiler/schedule.h"

#include <alloca.h>

#include <algorithm>

#include "compiler/placement.h"

namespace fusemm::compiler {

using Role = plan::Buffer::Role;

Schedule::Schedule(const Lowering& lowering, std::span<const Call> calls, std::span<const plan::Launcher> launchers,
                   const StaticLayout& layout, std::span<const int64_t> rows_per_token)
    : launchers_(launchers.size()) {
  const Placement placement = place(lowering, calls);
  workspace_bytes_ = placement.workspace_bytes;
  state_bytes_ = placement.state_bytes;
  for (const Call& call : calls) {
    Launch launch{.job = call.job, .scratch = placement.scratch[launches_.size()]};
    if (!rows_per_token.empty()) launch.rows_per_token = rows_per_token[launches_.size()];
    for (const plan::BufferId id : call.buffers) {
      const plan::Buffer& buffer = lowering.plan.buffers[id];
      int64_t position = buffer.index;
      if (buffer.role == Role::Temporary) position = placement.temporaries[id];
      if (buffer.is_immutable()) position = layout.offsets[id];
      launch.buffers.push_back({buffer.role, position, layout.owners[id]});
    }
    if (!launchers_[call.job]) launchers_[call.job] = launchers[call.job];
    most_buffers_ = std::max(most_buffers_, call.buffers.size());
    launches_.push_back(std::move(launch));
  }
}

void* Schedule::Location::in(const Addresses& addresses) const {
  switch (role) {
    case Role::Parameter: return const_cast<void*>(addresses.inputs[position]);  // No step writes one.
    case Role::Result: return addresses.outputs[position];
    case Role::Temporary: return addresses.workspace + position;
    case Role::Packed:
      return weight < std::ssize(addresses.packed) ? addresses.packed[weight].data + position : nullptr;
    case Role::Literal: break;
  }
  return addresses.literals + position;
}

void Schedule::enqueue(const Addresses& addresses) const {
  // On the stack, since a run allocates nothing. One step has no more buffers than a kernel can have arguments.
  auto* const pointers = static_cast<void**>(alloca(most_buffers_ * sizeof(void*)));
  for (const Launch& launch : launches_) {
    std::ranges::transform(launch.buffers, pointers, [&](const Location& location) { return location.in(addresses); });
    launchers_[launch.job]({.buffers = {pointers, launch.buffers.size()},
                            .scratch = addresses.workspace + launch.scratch,
                            .state = addresses.state,
                            .stream = addresses.stream,
                            .rows = addresses.tokens * launch.rows_per_token});
  }
}

}  // namespace fusemm::compiler
