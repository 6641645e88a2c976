#include "tests/stress/rig.h"

#include <algorithm>

#include "support/integers.h"
#include "tests/support/tensors.h"

namespace fusemm::stress_test {
namespace {

// One more than there are buffers, so that the last is the size of them all.
std::vector<std::size_t> offsets_of(const std::vector<BufferSpec>& specs) {
  std::vector<std::size_t> offsets{0};
  for (const BufferSpec& spec : specs) {
    offsets.push_back(offsets.back() + (spec.constant ? 0 : round_up(static_cast<int64_t>(spec.bytes), 256)));
  }
  return offsets;
}

// Counts, lengths and pages keep their values, and change places.
Tensor varied(const Tensor& tensor, int variant, std::size_t index) {
  if (tensor.type().dtype != DType::S32) return Tensor::random(tensor.type(), 100 * variant + index);
  std::vector<double> values = test::values_of(tensor);
  std::ranges::rotate(values, values.begin() + variant % std::ssize(values));
  return {tensor.type(), values};
}

Program compiled(const test::Case& each) {
  Options options = each.options;
  options.use_tuning_records = false;
  return compile(each.graph, options);
}

}  // namespace

cuda::DeviceBuffer uploaded(const Bytes& bytes) {
  cuda::DeviceBuffer buffer(bytes.size());
  cuda::upload(buffer.data(), bytes);
  return buffer;
}

cuda::DeviceBuffer poisoned(std::size_t bytes) {
  cuda::DeviceBuffer buffer(bytes);
  cuda::fill(buffer.data(), kPoison, bytes);
  return buffer;
}

Bytes downloaded(const cuda::DeviceBuffer& buffer, void* stream) {
  cuda::synchronize(stream);
  Bytes bytes(buffer.size());
  cuda::download(bytes, buffer.data());
  return bytes;
}

Rig::Rig(const test::Case& each)
    : program_(compiled(each)),
      tensors_(each.inputs.empty() ? test::random_inputs(each.graph) : each.inputs),
      input_offsets_(offsets_of(program_.parameters())),
      output_offsets_(offsets_of(program_.results())) {
  std::vector<cuda::DeviceBuffer> constants;
  std::vector<const void*> pointers(tensors_.size());
  for (const int index : each.options.constants) {
    pointers[index] = constants.emplace_back(uploaded(program_.parameters()[index].encode(tensors_[index]))).data();
  }
  weights_ = program_.pack(pointers);
}

Bytes Rig::inputs(int variant) const {
  Bytes block(input_bytes());
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    const BufferSpec& spec = program_.parameters()[i];
    if (!spec.constant) std::ranges::copy(spec.encode(varied(tensors_[i], variant, i)), &block[input_offsets_[i]]);
  }
  return block;
}

Bytes Rig::outputs_for(const Bytes& inputs) const {
  const cuda::DeviceBuffer in = uploaded(inputs), out = poisoned(output_bytes());
  const Workspace workspace(program_);
  enqueue(in.data(), out.data(), workspace, nullptr);
  return downloaded(out);
}

void Rig::enqueue(const std::byte* inputs, std::byte* outputs, const Workspace& workspace, void* stream) const {
  std::vector<const void*> in(input_offsets_.size() - 1);
  std::vector<void*> out(output_offsets_.size() - 1);
  for (std::size_t i = 0; i < in.size(); ++i) in[i] = inputs + input_offsets_[i];
  for (std::size_t i = 0; i < out.size(); ++i) out[i] = outputs + output_offsets_[i];
  program_.run(in, out, workspace.context(stream, weights_));
}

}  // namespace fusemm::stress_test
