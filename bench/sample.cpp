#include "bench/sample.h"

#include <algorithm>
#include <random>

#include "fusemm/evaluate.h"

namespace fusemm::bench {
namespace {

constexpr int64_t kRows = 24;
constexpr int64_t kColumns = 128;
constexpr int64_t kColumnsOfFewRows = 384;  // Fewer elements would make the error itself a noisy figure.
constexpr int kMostPeaks = 128;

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

}  // namespace

Sample spread_sample(const Size& size) {
  return {spread(size.m, kRows), spread(size.n, size.m < 8 ? kColumnsOfFewRows : kColumns)};
}

Observation observe(const Size& size, std::span<const BufferSpec> specs, std::span<const Buffer> outputs) {
  Observation seen{.sample = spread_sample(size)};
  const bool has_amax = outputs.size() > 1;
  if (has_amax) add_peaks(seen.sample, outputs[0].read(), size.n);
  seen.outputs.push_back(read_sample(outputs[0], specs[0].type, seen.sample));
  if (has_amax) seen.outputs.push_back(specs[1].decode(outputs[1].read()));
  return seen;
}

std::vector<Tensor> reference(const Case& item, std::span<const SharedTensor> inputs, const Sample& sample) {
  const std::vector<Input> specs = item.family->inputs(item.size);
  std::vector<Tensor> sampled;
  for (std::size_t i = 0; i < specs.size(); ++i) {
    const Rows rows = specs[i].rows;
    sampled.push_back(rows == Rows::None ? *inputs[i]
                                         : take_rows(*inputs[i], rows == Rows::Tokens ? sample.rows : sample.columns));
  }
  const Size size{std::ssize(sample.rows), std::ssize(sample.columns), item.size.k};
  return evaluate(item.family->graph(size, Purpose::Reference), sampled);
}

Tensor generate(const Input& input) {
  std::uint64_t seed = 0;
  for (const char letter : input.name) seed = seed * 131 + letter;
  if (input.mean == 0) return Tensor::random(input.type, seed, input.deviation);
  const Tensor noise = Tensor::random({DType::F32, input.type.shape}, seed);
  std::vector<double> values(input.type.elements());
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = input.mean + input.deviation * noise.at(i);
  return {input.type, values};
}

}  // namespace fusemm::bench
