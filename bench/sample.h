#pragma once

#include <span>
#include <vector>

#include "bench/suite.h"
#include "bench/timing.h"

namespace fusemm::bench {

/// A few thousand elements from all over the result, with its first and last row and column.
Sample spread_sample(const Size& size);

/// A case's outputs on a sample: [rows, columns] of the result, then the amax if there is one.
struct Observation {
  Sample sample;
  std::vector<Tensor> outputs;
};

/// Downloads a sample. Where there is an amax, the sample includes the result's largest elements, so that the amax
/// over the sample is that of the whole.
Observation observe(const Size& size, std::span<const BufferSpec> specs, std::span<const Buffer> outputs);

/// What the reference makes of the sampled rows of the inputs, in f32.
std::vector<Tensor> reference(const Case& item, std::span<const SharedTensor> inputs, const Sample& sample);

/// Reproducible data of the input's distribution. Experts overlap in it, each starting one row after the one before,
/// so that gigabytes of weights take the host no longer than one expert's. A cache has only its first pages,
/// which the others repeat.
Tensor generate(const Input& input);

/// The whole input, from what `generate` gave. A cache comes `copies` times, back to back.
Buffer upload(const Input& input, const Tensor& data, Device device, int64_t copies);

}  // namespace fusemm::bench
