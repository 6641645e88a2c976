#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "fusemm/options.h"

namespace fusemm::compiler {

/// Of every allocation, and of every temporary in the workspace.
inline constexpr std::int64_t kAlignment = 256;

/// Fills what a step is about to write: NaN in every float type that has it, so that an element left out shows.
inline constexpr std::byte kPoison{0xFF};

/// Bytes on the CPU or on the GPU. Copies share them. Every function returns once the bytes are in place.
class Memory {
 public:
  Memory() = default;
  Memory(Device device, std::size_t bytes, std::size_t alignment = kAlignment);

  std::byte* data() const { return data_; }
  std::size_t size() const { return size_; }

  void fill(std::byte value) const;
  void write(std::span<const std::byte> host, std::size_t offset = 0) const;
  std::vector<std::byte> read() const;
  /// `source` is on the same device.
  void copy_from(const std::byte* source, std::size_t bytes, std::size_t offset) const;

 private:
  Device device_ = Device::Cpu;
  std::shared_ptr<void> owner_;
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

Memory filled_memory(Device device, std::size_t bytes, std::byte value, std::size_t alignment = kAlignment);

/// Does not wait on a GPU.
void enqueue_copy(Device device, void* to, const void* from, std::size_t bytes, void* stream);

/// Waits for a stream. Work on the CPU is done when its launcher returns.
void synchronize(Device device, void* stream);

}  // namespace fusemm::compiler
