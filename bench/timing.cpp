#include "bench/timing.h"

#include <algorithm>
#include <chrono>
#include <numeric>

#include "cuda/timing.h"
#include "support/integers.h"

namespace fusemm::bench {
namespace {

constexpr std::byte kPoison{0xff};
constexpr int64_t kRingBytes = 200'000'000;
constexpr int64_t kMostCopies = 1024;  // Bounds the graph for weights under 200 kB.
constexpr int64_t kLeastLaunches = 8;

double time_on_host(const std::function<void(int, void*)>& run) {
  std::vector<double> samples(3);
  for (double& sample : samples) {
    const auto start = std::chrono::steady_clock::now();
    run(0, nullptr);
    sample = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(samples);
  return samples[1];
}

}  // namespace

Buffer Buffer::poisoned(Device device, std::size_t bytes) {
  Buffer buffer;
  buffer.on_gpu_ = device != Device::Cpu && bytes > 0;
  if (buffer.on_gpu_) {
    buffer.gpu_ = cuda::DeviceBuffer(bytes);
    cuda::fill(buffer.data(), kPoison, bytes);
  } else {
    buffer.host_.assign(bytes, kPoison);
  }
  return buffer;
}

Buffer Buffer::holding(Device device, std::span<const std::byte> bytes) {
  Buffer buffer = poisoned(device, bytes.size());
  buffer.write(0, bytes);
  return buffer;
}

void Buffer::write(std::size_t offset, std::span<const std::byte> bytes) {
  if (on_gpu_) {
    cuda::upload(data() + offset, bytes);
  } else {
    std::ranges::copy(bytes, data() + offset);
  }
}

void Buffer::repeat(std::size_t period, std::size_t end) {
  for (std::size_t filled = period; filled < end; filled *= 2) {
    const std::size_t bytes = std::min(filled, end - filled);
    if (on_gpu_) {
      cuda::copy(data() + filled, data(), bytes);
    } else {
      std::copy_n(data(), bytes, data() + filled);
    }
  }
}

void Buffer::read(std::size_t offset, std::span<std::byte> into) const {
  if (on_gpu_) {
    cuda::download(into, gpu_.data() + offset);
  } else {
    std::copy_n(host_.data() + offset, into.size(), into.data());
  }
}

std::vector<std::byte> Buffer::read() const {
  std::vector<std::byte> bytes(on_gpu_ ? gpu_.size() : host_.size());
  read(0, bytes);
  return bytes;
}

int64_t copies_needed(Device device, int64_t bytes) {
  return device == Device::Cpu || bytes == 0 ? 1 : std::min(ceil_div(kRingBytes, bytes), kMostCopies);
}

std::span<const PackedWeights> WeightRotation::copies_for(const Program& program, std::span<const void* const> inputs) {
  for (const std::vector<PackedWeights>& rotation : rotations_) {
    if (program.accepts(rotation.front())) return rotation;
  }
  std::vector<PackedWeights> rotation{program.pack(inputs)};
  const int64_t copies = copies_needed(program.device(), rotation.front().bytes());
  while (std::ssize(rotation) < copies) rotation.push_back(program.pack(inputs));
  return rotations_.emplace_back(std::move(rotation));
}

Timing time_program(const Program& program, const InputCopies& inputs, WeightRotation& weights) {
  const std::span<const PackedWeights> copies = weights.copies_for(program, inputs.front());
  const Workspace workspace(program);
  Timing timing;
  std::vector<void*> outputs;
  for (const BufferSpec& result : program.results()) {
    outputs.push_back(timing.outputs.emplace_back(Buffer::poisoned(program.device(), result.bytes)).data());
  }
  const auto run = [&](int launch, void* stream) {
    program.run(inputs[launch % inputs.size()], outputs, workspace.context(stream, copies[launch % copies.size()]));
  };
  // Whole turns of the rotation, so that a replay does not start on the copy that the one before ended on.
  const int launches = static_cast<int>(round_up(kLeastLaunches, std::lcm(std::ssize(copies), std::ssize(inputs))));
  timing.us = program.device() == Device::Cpu ? time_on_host(run) : cuda::time_launches(run, launches);
  return timing;
}

}  // namespace fusemm::bench
