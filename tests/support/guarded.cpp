#include "tests/support/guarded.h"

#include <algorithm>
#include <cstdint>

#include "support/text.h"

namespace fusemm::test {
namespace {

// NaN in every float type, so that a read past the end shows too.
constexpr std::byte kGuard{0xff};

}  // namespace

GuardedBuffer::GuardedBuffer(Device device, std::size_t bytes, int64_t alignment) : bytes_(bytes) {
  const int64_t boundary = std::max<int64_t>(alignment, 256);
  const std::size_t room = bytes + 2 * kGuardBytes + 2 * boundary;
  if (device == Device::Cpu) {
    host_.resize(room);
  } else {
    device_ = cuda::DeviceBuffer(room);
  }
  start_ = device == Device::Cpu ? host_.data() : device_.data();
  start_ += -reinterpret_cast<std::uintptr_t>(data()) % boundary + alignment % boundary;
  const std::vector<std::byte> guard(kGuardBytes, kGuard);
  write_at(0, guard);
  write_at(kGuardBytes + bytes, guard);
}

void GuardedBuffer::write_at(std::size_t offset, std::span<const std::byte> contents) {
  if (contents.empty()) return;
  if (host_.empty()) return cuda::upload(start_ + offset, contents);
  std::ranges::copy(contents, start_ + offset);
}

void GuardedBuffer::write(std::span<const std::byte> contents) { write_at(kGuardBytes, contents); }

void GuardedBuffer::fill(std::byte value) { write(std::vector<std::byte>(bytes_, value)); }

std::vector<std::byte> GuardedBuffer::read(const std::string& name) const {
  std::vector<std::byte> all(bytes_ + 2 * kGuardBytes);
  if (host_.empty()) {
    cuda::download(all, start_);
  } else {
    std::copy_n(start_, all.size(), all.begin());
  }
  const auto first = all.begin() + kGuardBytes;
  for (const auto guard : {all.begin(), all.end() - kGuardBytes}) {
    const auto touched = std::find_if(guard, guard + kGuardBytes, [](std::byte byte) { return byte != kGuard; });
    if (touched != guard + kGuardBytes) fail("{} has {} bytes, but byte {} was written", name, bytes_, touched - first);
  }
  return {first, all.end() - kGuardBytes};
}

}  // namespace fusemm::test
