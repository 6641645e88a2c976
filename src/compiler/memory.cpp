#include "compiler/memory.h"

#include <algorithm>
#include <cstdlib>

#include "cuda/device.h"
#include "support/text.h"

namespace fusemm::compiler {

Memory::Memory(Device device, std::size_t bytes, std::size_t alignment) : device_(device), size_(bytes) {
  if (bytes == 0) return;
  alignment = std::max<std::size_t>(alignment, kAlignment);
  std::size_t space = bytes + alignment;
  void* start = nullptr;
  if (device == Device::Cuda) {
    const auto buffer = std::make_shared<cuda::DeviceBuffer>(space);
    start = buffer->data();
    owner_ = buffer;
  } else {
    start = std::malloc(space);
    if (start == nullptr) fail("cannot allocate {} bytes of host memory", bytes);
    owner_.reset(start, std::free);
  }
  data_ = static_cast<std::byte*>(std::align(alignment, bytes, start, space));
}

void Memory::fill(std::byte value) const {
  if (size_ == 0) return;
  if (device_ == Device::Cuda) return cuda::fill(data_, value, size_);
  std::fill_n(data_, size_, value);
}

void Memory::write(std::span<const std::byte> host, std::size_t offset) const {
  if (host.empty()) return;
  if (device_ == Device::Cuda) return cuda::upload(data_ + offset, host);
  std::ranges::copy(host, data_ + offset);
}

std::vector<std::byte> Memory::read() const {
  if (device_ != Device::Cuda || size_ == 0) return {data_, data_ + size_};
  std::vector<std::byte> host(size_);
  cuda::download(host, data_);
  return host;
}

void Memory::copy_from(const std::byte* source, std::size_t bytes, std::size_t offset) const {
  if (bytes == 0) return;
  if (device_ == Device::Cuda) return cuda::copy(data_ + offset, source, bytes);
  std::copy_n(source, bytes, data_ + offset);
}

Memory filled_memory(Device device, std::size_t bytes, std::byte value, std::size_t alignment) {
  Memory memory(device, bytes, alignment);
  memory.fill(value);
  return memory;
}

void enqueue_copy(Device device, void* to, const void* from, std::size_t bytes, void* stream) {
  if (device == Device::Cuda) return cuda::enqueue_copy(to, from, bytes, stream);
  std::copy_n(static_cast<const std::byte*>(from), bytes, static_cast<std::byte*>(to));
}

void synchronize(Device device, void* stream) {
  if (device == Device::Cuda) cuda::synchronize(stream);
}

}  // namespace fusemm::compiler
