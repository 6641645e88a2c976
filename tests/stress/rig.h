#pragma once

#include <cstddef>
#include <vector>

#include "cuda/device.h"
#include "fusemm/program.h"
#include "tests/support/reference.h"

namespace fusemm::stress_test {

using Bytes = std::vector<std::byte>;

/// What outputs hold before a run.
constexpr std::byte kPoison{0xff};

cuda::DeviceBuffer uploaded(const Bytes& bytes);
cuda::DeviceBuffer poisoned(std::size_t bytes);
/// Waits for the stream first.
Bytes downloaded(const cuda::DeviceBuffer& buffer, void* stream = nullptr);

/// A program with its weights packed. All its other inputs lie in one block of memory, and its outputs in another.
class Rig {
 public:
  explicit Rig(const test::Case& each);

  const Program& program() const { return program_; }
  /// Both are multiples of 256.
  std::size_t input_bytes() const { return input_offsets_.back(); }
  std::size_t output_bytes() const { return output_offsets_.back(); }

  /// From one variant to the next every input changes, counts and lengths too.
  Bytes inputs(int variant) const;
  /// The outputs of a run that has the GPU's stream, its buffers and its workspace to itself.
  Bytes outputs_for(const Bytes& inputs) const;

  void enqueue(const std::byte* inputs, std::byte* outputs, const Workspace& workspace, void* stream) const;

 private:
  Program program_;
  std::vector<Tensor> tensors_;
  std::vector<std::size_t> input_offsets_, output_offsets_;
  PackedWeights weights_;
};

}  // namespace fusemm::stress_test
