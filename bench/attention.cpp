#include "bench/attention.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "support/parallel.h"

namespace fusemm::bench {
namespace {

using enum DType;

enum Parameter : std::uint8_t { kQuery, kKeys, kLengths, kPageTable, kValues };
/// An E4M3 cache has these last, so many from the end.
enum Scale : std::uint8_t { kValueScale = 1, kKeyScale };

constexpr int64_t kPageSize = 64, kRotarySize = 64;

std::vector<double> shuffled(std::vector<double> values) {
  std::ranges::shuffle(values, std::minstd_rand());
  return values;
}

std::vector<double> lengths_of(const Size& size, Lengths kind) {
  const int64_t last = size.groups - 1, reach = kind == Lengths::Ragged && last > 0 ? size.k * 15 / 16 : 0;
  std::vector<double> lengths;
  for (int64_t request = 0; request <= last; ++request) {
    const int64_t deviation = reach * (2 * request - last) / std::max<int64_t>(last, 1);
    lengths.push_back(static_cast<double>(size.k + deviation));
  }
  return shuffled(lengths);
}

int64_t pages_for(double length) { return ceil_div(static_cast<int64_t>(length), kPageSize); }

/// Deals out each page once. The rest of a short request's row is 0.
Input page_table(const std::vector<double>& lengths, int64_t pages) {
  std::vector<double> deck(pages);
  std::iota(deck.begin(), deck.end(), 0);
  deck = shuffled(deck);
  const int64_t width = pages_for(std::ranges::max(lengths));
  Input table{.name = "pages", .type = {S32, {std::ssize(lengths), width}}};
  table.values.resize(table.type.elements());
  auto next = deck.begin();
  for (int64_t request = 0; request < std::ssize(lengths); ++request) {
    next = std::ranges::copy_n(next, pages_for(lengths[request]), &table.values[request * width]).in;
  }
  return table;
}

/// Reads a cache through a table of all its codes, which is many times faster than `Tensor::at`.
class CacheReader {
 public:
  CacheReader(const Tensor& cache, const Size& size, CacheLayout layout)
      : cache_(cache), size_(size), layout_(layout), width_(bits_of(cache.type().dtype) / 8) {
    Tensor codes({cache.type().dtype, {1 << (8 * width_)}});
    for (int code = 0; code < codes.type().elements(); ++code) {
      std::memcpy(&codes.bytes()[code * width_], &code, width_);
      numbers_.push_back(codes.at(code));
    }
  }

  void read(int64_t page, int64_t key, int64_t head, std::span<double> into) const {
    const int64_t within = layout_ == CacheLayout::HND ? head * kPageSize + key : key * size_.kv_heads + head;
    const int64_t row = page % cache_.type().shape[0] * kPageSize * size_.kv_heads + within;
    const auto* bytes = reinterpret_cast<const std::uint8_t*>(&cache_.bytes()[row * size_.n * width_]);
    for (int64_t i = 0; i < size_.n; ++i)
      into[i] = numbers_[width_ == 1 ? bytes[i] : bytes[2 * i] + 256 * bytes[2 * i + 1]];
  }

 private:
  const Tensor& cache_;
  Size size_;
  CacheLayout layout_;
  int64_t width_;
  std::vector<double> numbers_;
};

}  // namespace

std::vector<Input> attention_inputs(const Size& size, const Decoding& decoding) {
  const DType cache = decoding.cache;
  const Input counted{.name = "lengths", .type = {S32, {size.groups}}, .values = lengths_of(size, decoding.lengths)};
  int64_t pages = 0;
  for (const double length : counted.values) pages += pages_for(length);
  TensorType type{cache, {pages, size.kv_heads, kPageSize, size.n}};
  if (decoding.layout == CacheLayout::NHD) std::swap(type.shape[1], type.shape[2]);
  const double deviation = cache == E4M3 ? kFp8Deviation : 1;
  std::vector<Input> inputs{{.name = "q", .type = {BF16, {size.rows() * decoding.tokens, size.n}}},
                            {.name = "k", .type = type, .deviation = deviation},
                            counted,
                            page_table(counted.values, pages)};
  if (!decoding.is_latent) inputs.push_back({.name = "v", .type = type, .deviation = deviation});
  if (cache == E4M3) {
    for (const char* name : {"sk", "sv"})
      inputs.push_back({.name = name, .type = {F32, {}}, .values = {1 / deviation}});
  }
  return inputs;
}

Size attention_result_size(const Size& size, const Decoding& decoding) {
  Size result = size;
  result.m *= decoding.tokens;
  if (decoding.is_latent && size.n > kRotarySize) result.n -= kRotarySize;
  return result;
}

Value attention_output(const Size& size, std::span<const Value> inputs, const Decoding& decoding) {
  AttentionOptions options{.lengths = inputs[kLengths], .page_table = inputs[kPageTable], .layout = decoding.layout};
  if (decoding.cache == E4M3) {
    options.key_scale = inputs[inputs.size() - kKeyScale];
    options.value_scale = inputs[inputs.size() - kValueScale];
  }
  const Value query = reshape(inputs[kQuery], {size.groups, decoding.tokens, size.m, size.n});
  Shape values = inputs[kKeys].shape();
  values.back() = attention_result_size(size, decoding).n;
  return decode_attention(query, inputs[kKeys],
                          decoding.is_latent ? slice(inputs[kKeys], Shape(4, 0), values) : inputs[kValues], options);
}

Tensor attention_reference(const Size& size, std::span<const SharedTensor> inputs, const Sample& sample,
                           const Decoding& decoding) {
  const CacheReader keys(*inputs[kKeys], size, decoding.layout);
  const CacheReader values(*inputs[decoding.is_latent ? kKeys : kValues], size, decoding.layout);
  const auto scale = [&](Scale which) { return decoding.cache == E4M3 ? inputs[inputs.size() - which]->at(0) : 1; };
  const Tensor& table = *inputs[kPageTable];
  const auto attend = [&](int64_t row) {
    const int64_t request = row / size.m / decoding.tokens, token = row / size.m % decoding.tokens;
    const int64_t head = row % size.m / (size.m / size.kv_heads);
    std::vector<double> query(size.n), line(size.n), sums(size.n);
    for (int64_t i = 0; i < size.n; ++i)
      query[i] = inputs[kQuery]->at(row * size.n + i) * scale(kKeyScale) / std::sqrt(size.n);
    const int64_t length = static_cast<int64_t>(inputs[kLengths]->at(request)) - (decoding.tokens - 1 - token);
    double total = 0;
    for (int64_t key = 0; key < length; ++key) {
      const auto page = static_cast<int64_t>(table.at(request * table.type().shape[1] + key / kPageSize));
      keys.read(page, key % kPageSize, head, line);
      // Scores of variance 1 need no maximum in f64.
      const double weight = std::exp(std::inner_product(query.begin(), query.end(), line.begin(), 0.0));
      total += weight;
      values.read(page, key % kPageSize, head, line);
      for (int64_t i = 0; i < size.n; ++i) sums[i] += weight * line[i];
    }
    for (double& sum : sums) sum *= scale(kValueScale) / total;
    return sums;
  };

  const int64_t columns = std::ssize(sample.columns);
  Tensor result({F32, {std::ssize(sample.rows), columns}});
  parallel_for(std::ssize(sample.rows), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const std::vector<double> row = attend(sample.rows[i]);
      for (int64_t j = 0; j < columns; ++j) result.set(i * columns + j, row[sample.columns[j]]);
    }
  });
  return result;
}

}  // namespace fusemm::bench
