#include "compiler/fingerprint.h"

#include "support/sha256.h"
#include "support/text.h"

namespace fusemm::compiler {

std::string packing_fingerprint(const Lowering& lowering) {
  using Role = plan::Buffer::Role;
  const std::vector<plan::Buffer>& buffers = lowering.plan.buffers;
  std::string text = lowering.platform.target.name();

  // Buffer ids depend on the rest of the plan, and so on M. These labels do not.
  std::vector<std::string> labels(buffers.size());
  int label_count = 0;
  for (std::size_t id = 0; id < buffers.size(); ++id) {
    if (buffers[id].role != Role::Packed) continue;
    labels[id] = format("packed {}", label_count++);
    text += format(" {}", buffers[id].bytes);
  }
  const auto new_label = [&](const plan::Buffer& buffer) {
    if (buffer.role == Role::Parameter) return format("parameter {}", buffer.index);
    if (buffer.role != Role::Literal) return format("temporary {}", label_count++);
    const std::span<const std::byte> bytes = buffer.literal->bytes();
    return sha256({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  };

  for (const Call& call : lowering.prepare) {
    text += "\n" + lowering.jobs[call.job].task.identity();
    for (const plan::BufferId id : call.buffers) {
      if (labels[id].empty()) labels[id] = new_label(buffers[id]);
      text += labels[id] + ",";
    }
  }
  return sha256(text);
}

}  // namespace fusemm::compiler
