#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "cuda/device.h"
#include "fusemm/options.h"
#include "support/integers.h"

namespace fusemm::test {

/// A buffer on either device, between two guards. Its address is a multiple of `alignment` and, below 256, of no more.
class GuardedBuffer {
 public:
  GuardedBuffer(Device device, std::size_t bytes, int64_t alignment = 256);

  void* data() const { return start_ + kGuardBytes; }

  void write(std::span<const std::byte> contents);
  void fill(std::byte value);
  /// Throws an Error that names the buffer if anything has been written to a guard.
  std::vector<std::byte> read(const std::string& name) const;

 private:
  static constexpr std::size_t kGuardBytes = 4096;

  void write_at(std::size_t offset, std::span<const std::byte> contents);

  std::size_t bytes_;
  std::vector<std::byte> host_;
  cuda::DeviceBuffer device_;
  std::byte* start_ = nullptr;
};

}  // namespace fusemm::test
