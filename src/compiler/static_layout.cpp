#include "compiler/static_layout.h"

#include <map>

#include "compiler/memory.h"
#include "support/sha256.h"
#include "support/text.h"

namespace fusemm::compiler {
namespace {

using Role = plan::Buffer::Role;

constexpr int kNoWeight = -1;

// Buffer ids and the order of steps depend on the rest of the graph, and on M. So a buffer goes by a label, which is a
// digest of the step that fills it and of the labels that this step reads.
std::vector<std::string> label_buffers(const Lowering& lowering, std::vector<int>& owners) {
  const std::vector<plan::Buffer>& buffers = lowering.plan.buffers;
  std::vector<std::string> labels(buffers.size());
  for (int weight = 0; weight < std::ssize(lowering.weights); ++weight) {
    for (int part = 0; const int parameter : lowering.weights[weight]) {  // Its index is also its buffer's.
      owners[parameter] = weight;
      // A step that only copies bytes does not show what they mean.
      const ir::Node& node = lowering.graph[lowering.graph.parameters()[parameter]];
      const Layout& layout = node.get<ir::ParameterAttributes>().layout;
      labels[parameter] = format("part {} {} {}", part++, to_string(node.type), join(layout.strides));
    }
  }
  for (const Call& call : lowering.prepare) {
    const Task& task = lowering.jobs[call.job].task;
    std::string text = task.identity();
    int owner = kNoWeight;
    for (const plan::BufferId id : call.buffers) {
      if (buffers[id].role == Role::Literal && labels[id].empty()) {
        const std::span<const std::byte> bytes = buffers[id].literal->bytes();
        labels[id] = sha256({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
      }
      text += labels[id] + ",";
      if (owners[id] != kNoWeight && owner != kNoWeight && owners[id] != owner) {
        fail("weights {} and {} cannot be packed apart, as one step reads both; make them one weight", owner,
             owners[id]);
      }
      owner = std::max(owner, owners[id]);
    }
    for (const plan::Access& output : task.outputs()) {
      owners[call.buffers[output.buffer]] = owner;
      labels[call.buffers[output.buffer]] = sha256(format("{}{}", text, output.buffer));
    }
  }
  // A packed copy of a literal, such as a scale, goes with the codes that its matmul reads before it.
  for (int last = 0; const Call& call : lowering.steps) {
    for (const plan::BufferId id : call.buffers) {
      if (buffers[id].role == Role::Packed) last = owners[id] = owners[id] == kNoWeight ? last : owners[id];
    }
  }
  return labels;
}

}  // namespace

StaticLayout::StaticLayout(const Lowering& lowering)
    : weights(lowering.weights.size()), owners(lowering.plan.buffers.size(), kNoWeight), offsets(owners.size()) {
  const std::vector<plan::Buffer>& buffers = lowering.plan.buffers;
  const std::vector<std::string> labels = label_buffers(lowering, owners);
  std::multimap<std::string, std::size_t> packed;
  for (std::size_t id = 0; id < buffers.size(); ++id) {
    if (buffers[id].role == Role::Packed) packed.emplace(labels[id], id);
    if (buffers[id].role != Role::Literal) continue;
    offsets[id] = literal_bytes;
    literal_bytes += round_up(buffers[id].bytes, kAlignment);
  }
  for (const auto& [label, id] : packed) {
    WeightSpec& weight = weights[owners[id]];
    offsets[id] = static_cast<int64_t>(weight.packed_bytes);
    weight.packed_bytes += round_up(buffers[id].bytes, kAlignment);
    weight.packing += label;
  }
  for (WeightSpec& weight : weights) {
    weight.packing = sha256(lowering.platform.target.name() + weight.packing);
    whole.packed_bytes += weight.packed_bytes;
    whole.packing += weight.packing;
  }
}

}  // namespace fusemm::compiler
