#include "bench/sample.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "fusemm/evaluate.h"
#include "host/memory.h"
#include "ir/dtype.h"
#include "support/parallel.h"

namespace fusemm::bench {
namespace {

constexpr int64_t kRows = 24;
constexpr int64_t kColumns = 128;
constexpr int64_t kColumnsOfFewRows = 384;  // Fewer elements would make the error itself a noisy figure.
constexpr int kMostPeaks = 128;
constexpr int64_t kDistinctPages = 127;  // A prime, so that no error of a stride finds an equal page.

/// One position from each of `count` equal stretches, so that no stride hides a fault.
std::vector<int64_t> spread(int64_t extent, int64_t count) {
  count = std::min(count, extent);
  std::minstd_rand random;
  std::vector<int64_t> positions;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t begin = i * extent / count, end = (i + 1) * extent / count;
    positions.push_back(begin + static_cast<int64_t>(random()) % (end - begin));
  }
  positions.front() = 0;
  positions.back() = extent - 1;
  return positions;
}

void insert_sorted(std::vector<int64_t>& positions, int64_t position) {
  const auto place = std::ranges::lower_bound(positions, position);
  if (place == positions.end() || *place != position) positions.insert(place, position);
}

/// Adds the places of the largest code in an E4M3 matrix.
void add_peaks(Sample& sample, std::span<const std::byte> codes, int64_t columns) {
  constexpr std::byte kMagnitude{0x7f};
  std::byte largest{0};
  for (const std::byte code : codes) largest = std::max(largest, code & kMagnitude);
  for (int64_t i = 0, peaks = 0; i < std::ssize(codes) && peaks < kMostPeaks; ++i) {
    if ((codes[i] & kMagnitude) != largest) continue;
    insert_sorted(sample.rows, i / columns);
    insert_sorted(sample.columns, i % columns);
    ++peaks;
  }
}

Tensor read_sample(const Buffer& matrix, const TensorType& type, const Sample& sample) {
  const int64_t width = bits_of(type.dtype) / 8;
  Tensor sampled({type.dtype, {std::ssize(sample.rows), std::ssize(sample.columns)}});
  std::byte* out = sampled.bytes().data();
  std::vector<std::byte> line(type.shape[1] * width);
  for (const int64_t row : sample.rows) {
    matrix.read(row * line.size(), line);
    for (const int64_t column : sample.columns) out = std::copy_n(&line[column * width], width, out);
  }
  return sampled;
}

Tensor take_rows(const Tensor& tensor, std::span<const int64_t> rows) {
  TensorType type = tensor.type();
  const int64_t row_bytes = std::ssize(tensor.bytes()) / type.shape[0];
  type.shape[0] = std::ssize(rows);
  Tensor taken(type);
  std::byte* out = taken.bytes().data();
  for (const int64_t row : rows) out = std::copy_n(&tensor.bytes()[row * row_bytes], row_bytes, out);
  return taken;
}

/// The same bytes in another shape.
Tensor reshaped(const Tensor& tensor, const Shape& shape) {
  Tensor result({tensor.type().dtype, shape});
  std::ranges::copy(tensor.bytes(), result.bytes().begin());
  return result;
}

/// The expert of each sampled row.
std::vector<int64_t> experts_of(const Sample& sample, std::vector<double> counts) {
  std::partial_sum(counts.begin(), counts.end(), counts.begin());
  std::vector<int64_t> experts;
  for (const int64_t row : sample.rows) experts.push_back(std::ranges::upper_bound(counts, row) - counts.begin());
  return experts;
}

/// In a sample each row is a group of its own, with the sampled channels of its expert.
Tensor sample_of(const Input& input, const Tensor& data, const Sample& sample, const std::vector<double>& counts) {
  const int64_t rows = std::ssize(sample.rows);
  if (!input.values.empty()) return {{input.type.dtype, {rows}}, std::vector(rows, 1.0)};
  if (input.rows != Rows::Channels) return input.rows == Rows::Tokens ? take_rows(data, sample.rows) : data;
  std::vector<int64_t> channels;
  for (const int64_t expert : input.has_experts() ? experts_of(sample, counts) : std::vector<int64_t>{0}) {
    for (const int64_t column : sample.columns) channels.push_back(expert + column / input.block);
  }
  const Tensor taken = take_rows(data, channels);
  return input.has_experts() ? reshaped(taken, {rows, std::ssize(sample.columns), input.type.shape[2]}) : taken;
}

}  // namespace

Sample spread_sample(const Size& size) {
  return {spread(size.rows(), kRows), spread(size.n, size.rows() < 8 ? kColumnsOfFewRows : kColumns)};
}

Observation observe(const Size& size, std::span<const BufferSpec> specs, std::span<const Buffer> outputs) {
  Observation seen{.sample = spread_sample(size)};
  const bool has_amax = outputs.size() > 1;
  if (has_amax) add_peaks(seen.sample, outputs[0].read(), size.n);
  seen.outputs.push_back(read_sample(outputs[0], {specs[0].type.dtype, {size.rows(), size.n}}, seen.sample));
  if (has_amax) seen.outputs.push_back(specs[1].decode(outputs[1].read()));
  return seen;
}

std::vector<Tensor> reference(const Case& item, std::span<const SharedTensor> inputs, const Sample& sample) {
  if (item.family->reference != nullptr) return {item.family->reference(item.size, inputs, sample)};
  std::vector<Input> specs = item.family->inputs(item.size);
  std::vector<Tensor> sampled;
  for (std::size_t i = 0; i < specs.size(); ++i) {
    specs[i].type = sampled.emplace_back(sample_of(specs[i], *inputs[i], sample, specs.back().values)).type();
  }
  return evaluate(item.family->graph_of(item.size, specs, Purpose::Reference), sampled);
}

Tensor generate(const Input& input) {
  if (!input.values.empty()) return {input.type, input.values};
  TensorType type = input.type;
  if (input.has_experts()) type.shape = {type.shape[0] - 1 + type.shape[1], type.shape[2]};
  if (input.is_cache()) type.shape[0] = std::min(type.shape[0], kDistinctPages);
  std::uint64_t seed = 0;
  for (const char letter : input.name) seed = seed * 131 + letter;
  if (input.mean == 0) return Tensor::random(type, seed, input.deviation);
  const Tensor noise = Tensor::random({DType::F32, type.shape}, seed);
  Tensor tensor(type);
  parallel_for(type.elements(), 1 << 16, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) tensor.set(i, input.mean + input.deviation * noise.at(i));
  });
  return tensor;
}

Buffer upload(const Input& input, const Tensor& data, Device device, int64_t copies) {
  if (input.is_cache()) {
    const int64_t bytes = ir::bytes_of(input.type.dtype, input.type.elements());
    Buffer buffer = Buffer::poisoned(device, copies * bytes);
    buffer.write(0, data.bytes());
    buffer.repeat(data.bytes().size(), bytes);
    buffer.repeat(bytes, copies * bytes);
    return buffer;
  }
  const int bits = bits_of(input.type.dtype);
  const std::vector<std::byte> nibbles = bits == 4 ? host::to_memory(data) : std::vector<std::byte>();
  const std::span<const std::byte> bytes = bits == 4 ? nibbles : data.bytes();
  if (!input.has_experts()) return Buffer::holding(device, bytes);

  const int64_t experts = input.type.shape[0], rows = input.type.shape[1], row_bits = input.type.shape[2] * bits;
  if (row_bits % 8 != 0) {
    std::vector<int64_t> all(experts * rows);
    for (int64_t i = 0; i < std::ssize(all); ++i) all[i] = i / rows + i % rows;
    return Buffer::holding(device, host::to_memory(take_rows(data, all)));
  }
  Buffer buffer = Buffer::poisoned(device, experts * rows * row_bits / 8);
  for (int64_t expert = 0; expert < experts; ++expert) {
    buffer.write(expert * rows * row_bits / 8, bytes.subspan(expert * row_bits / 8, rows * row_bits / 8));
  }
  return buffer;
}

}  // namespace fusemm::bench
