#include "compiler/tuning/workbench.h"

#include <algorithm>
#include <cmath>

#include "host/attention.h"
#include "host/matmul.h"
#include "host/memory.h"
#include "host/scalar.h"

namespace fusemm::compiler {
namespace {

// Drawing a hundred million numbers would take longer than the tuning. A prime period keeps the rows distinct.
constexpr int64_t kRandomPeriod = 262139;

// Small enough that sums, and chains of layers, stay within every result type, as they do in a model.
double deviation_for(const TensorType& type) {
  if (ir::is_narrow_float(type.dtype)) return 1;
  return 1 / std::sqrt(static_cast<double>(std::ranges::max(type.shape)));
}

Tensor random_period(const TensorType& type, int64_t bytes, int seed) {
  // A lone float is a scale, which is positive, and may be a divisor.
  if (ir::is_float(type.dtype) && type.elements() == 1) return {{type.dtype, {1}}, std::array{0.25 + seed % 8 / 32.0}};
  const int64_t period = ir::is_sub_byte(type.dtype) ? 2 * kRandomPeriod : kRandomPeriod;
  const TensorType period_type{type.dtype, {std::min(period, bytes * 8 / bits_of(type.dtype))}};
  Tensor tensor = Tensor::random(period_type, seed, type.elements() == 1 ? 1 : deviation_for(type));
  // Wide integers may be lengths, and a negative one would mask everything.
  if (ir::is_integer(type.dtype) && bits_of(type.dtype) > 8) {
    for (int64_t i = 0; i < period_type.elements(); ++i) tensor.set(i, 1 + std::abs(tensor.at(i)));
  }
  return tensor;
}

void fill_periodically(const Memory& memory, const Tensor& tensor) {
  const std::vector<std::byte> period = host::to_memory(tensor);
  memory.write(period);
  for (std::size_t filled = period.size(); filled < memory.size(); filled *= 2) {
    memory.copy_from(memory.data(), std::min(filled, memory.size() - filled), filled);
  }
}

// Replaces random inputs that would make a step's work unlike that in a model. Literals stay as the graph has them.
class Staging {
 public:
  Staging(const Task& task, std::span<const Memory> buffers) : task_(task), buffers_(buffers) {}

  // Random counts, or routing by random indices, would leave most experts or most rows without work.
  void arrange(const plan::Matmul& matmul) const {
    if (matmul.expert_rows)
      write(matmul.expert_rows->counts, 1, host::sample_counts(matmul.batch, matmul.m, matmul.expert_rows->masked));
  }

  void arrange(const plan::Attention& attention) const {
    // With small queries and keys all keys would weigh the same, and a wrong score would not show.
    for (const plan::Access* heads : {&attention.query, &attention.keys}) {
      if (is_literal(*heads)) continue;
      const Memory& memory = buffers_[heads->buffer];
      const int64_t elements = std::min(kRandomPeriod, std::ssize(memory) * 8 / bits_of(heads->dtype));
      fill_periodically(memory, Tensor::random({heads->dtype, {elements}}, heads->buffer));
    }
    const int64_t width = attention.pages_per_request;
    if (attention.page_table)
      write(*attention.page_table, width, host::sample_pages(attention.requests * width, attention.pages));
    if (attention.lengths) write(*attention.lengths, 1, host::sample_lengths(attention.requests, attention.capacity()));
    if (attention.starts) write(*attention.starts, 1, std::vector<int64_t>(attention.requests));
    if (attention.query_starts) {
      write(*attention.query_starts, 1,
            host::sample_query_starts(attention.requests, *attention.packed, attention.tokens));
    }
  }

  void arrange(const auto& /*work*/) const {}

 private:
  bool is_literal(const plan::Access& access) const {
    return task_.buffers[access.buffer].role == plan::Buffer::Role::Literal;
  }

  // `width` numbers for each batch.
  void write(const plan::Access& access, int64_t width, const std::vector<int64_t>& numbers) const {
    if (is_literal(access)) return;
    std::vector<std::byte> bytes = buffers_[access.buffer].read();
    for (int64_t i = 0; i < std::ssize(numbers); ++i) {
      host::write_element(bytes.data(), access.dtype, access.offset({i / width, 0, i % width}), numbers[i]);
    }
    buffers_[access.buffer].write(bytes);
  }

  const Task& task_;
  std::span<const Memory> buffers_;
};

}  // namespace

Workbench::Workbench(const Lowering& lowering)
    : lowering_(lowering), buffers_(lowering.plan.buffers.size()), last_use_(buffers_.size()) {
  for (const std::vector<Call>* calls : {&lowering.prepare, &lowering.steps}) {
    for (const Call& call : *calls) {
      for (const plan::BufferId id : call.buffers) last_use_[id] = &call;
    }
  }
}

Memory Workbench::make_buffer(const plan::Buffer& buffer) const {
  Memory memory(lowering_.platform.device(), buffer.bytes, buffer.alignment);
  if (buffer.role == plan::Buffer::Role::Parameter) {
    const TensorType& type = lowering_.graph[lowering_.graph.parameters()[buffer.index]].type;
    if (buffer.bytes > 0) fill_periodically(memory, random_period(type, buffer.bytes, buffer.index));
  } else if (buffer.role == plan::Buffer::Role::Literal) {
    memory.write(host::to_memory(*buffer.literal));
  } else {
    memory.fill({});
  }
  return memory;
}

std::vector<Memory> Workbench::buffers_of(const Call& call) {
  std::vector<Memory> buffers;
  for (const plan::BufferId id : call.buffers) {
    if (buffers_[id].size() == 0) buffers_[id] = make_buffer(lowering_.plan.buffers[id]);
    buffers.push_back(buffers_[id]);
  }
  const Task& task = lowering_.jobs[call.job].task;
  std::visit([&](const auto& work) { Staging(task, buffers).arrange(work); }, task.step.work);
  return buffers;
}

void Workbench::run(const Call& call, const plan::Candidate& candidate, const plan::Launcher& launcher) {
  const Device device = lowering_.platform.device();
  const Memory scratch(device, candidate.scratch_bytes);
  const Memory state = filled_memory(device, candidate.state_bytes, {});
  launcher({.buffers = pointers_to(buffers_of(call)), .scratch = scratch.data(), .state = state.data()});
  synchronize(device, nullptr);
  for (const plan::BufferId id : call.buffers) {
    if (last_use_[id] == &call) buffers_[id] = {};
  }
}

std::vector<void*> pointers_to(std::span<const Memory> buffers) {
  std::vector<void*> pointers;
  for (const Memory& buffer : buffers) pointers.push_back(buffer.data());
  return pointers;
}

}  // namespace fusemm::compiler
