#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "cuda/device.h"
#include "fusemm/program.h"

namespace fusemm::bench {

/// Memory that a program on `device` can use.
class Buffer {
 public:
  /// Every bit is set, which is NaN in each float type.
  static Buffer poisoned(Device device, std::size_t bytes);
  static Buffer holding(Device device, std::span<const std::byte> bytes);

  std::byte* data() { return on_gpu_ ? gpu_.data() : host_.data(); }
  void write(std::size_t offset, std::span<const std::byte> bytes);
  /// Repeats the first `period` bytes up to `end`.
  void repeat(std::size_t period, std::size_t end);
  void read(std::size_t offset, std::span<std::byte> into) const;
  std::vector<std::byte> read() const;

 private:
  bool on_gpu_ = false;
  cuda::DeviceBuffer gpu_;
  std::vector<std::byte> host_;
};

/// Enough copies of so many bytes that none is still in L2 when its turn comes again.
int64_t copies_needed(Device device, int64_t bytes);

/// Packed copies of one set of weights.
class WeightRotation {
 public:
  /// Packs unless an earlier program's copies will do.
  std::span<const PackedWeights> copies_for(const Program& program, std::span<const void* const> inputs);

 private:
  std::vector<std::vector<PackedWeights>> rotations_;
};

struct Timing {
  double us = 0;
  std::vector<Buffer> outputs;  ///< As the last launch left them.
};

/// The addresses of a program's inputs, once for each copy of its caches.
using InputCopies = std::vector<std::vector<const void*>>;

/// Times back-to-back runs that rotate over the inputs and the weights. The outputs are poisoned first.
Timing time_program(const Program& program, const InputCopies& inputs, WeightRotation& weights);

}  // namespace fusemm::bench
