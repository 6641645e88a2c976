#include "fusemm/tensor.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>

#include "host/encoding.h"
#include "host/scalar.h"
#include "support/parallel.h"
#include "support/text.h"

namespace fusemm {
namespace {

using std::uint64_t;

// Random tensors are drawn from a table of this many equally likely values.
constexpr int kTableSize = 1 << 14;
constexpr int kDrawsPerHash = 4;

std::vector<std::byte> zeros_for(const TensorType& type) {
  int64_t bytes = ir::bytes_of(type.dtype, 1);
  for (const int64_t size : type.shape) {
    if (size < 0) fail("tensor {} has a negative dimension", to_string(type));
    if (__builtin_mul_overflow(bytes, size, &bytes)) fail("tensor {} is too large", to_string(type));
  }
  try {
    return std::vector<std::byte>(bytes);
  } catch (const std::bad_alloc&) {
    fail("tensor {} needs {} bytes, more than the host's memory", to_string(type), bytes);
  }
}

void check_index(const TensorType& type, int64_t index) {
  if (index < 0 || index >= type.elements()) fail("element {} is outside the tensor {}", index, to_string(type));
}

// SplitMix64's finalizer.
uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// Evenly spaced quantiles of the standard normal distribution, each by Newton's method from the one before.
std::vector<double> normal_quantiles() {
  std::vector<double> quantiles;
  double x = 0;
  for (int i = 1; i < kTableSize; i += 2) {
    for (int step = 0; step < 5; ++step) {
      const double excess = std::erf(x) - static_cast<double>(i) / kTableSize;
      x -= excess * std::exp(x * x) / (2 * std::numbers::inv_sqrtpi);
    }
    quantiles.insert(quantiles.end(), {x * std::numbers::sqrt2, -x * std::numbers::sqrt2});
  }
  return quantiles;
}

template <class E>
std::vector<typename E::Bits> random_table(DType dtype, double deviation) {
  std::vector<typename E::Bits> table(kTableSize);
  const bool has_sign = ir::info(dtype).has_sign;
  if constexpr (host::encoding::kIsFloat<E>) {
    static const std::vector<double> quantiles = normal_quantiles();
    const double lowest = ir::lowest(dtype), largest = ir::largest(dtype);
    for (int i = 0; i < kTableSize; ++i) {
      const double value = quantiles[i] * deviation;
      table[i] = E::encode(std::clamp(has_sign ? value : std::abs(value), lowest, largest));
    }
  } else {
    const int count = dtype == DType::Pred ? 2 : 256;
    for (int i = 0; i < kTableSize; ++i) table[i] = E::encode(has_sign ? static_cast<std::int8_t>(i) : i % count);
  }
  return table;
}

// Each element depends on the seed and its position alone, so not on the number of threads.
template <class Bits>
void draw(std::span<std::byte> bytes, const std::vector<Bits>& table, uint64_t seed) {
  const uint64_t key = mix(seed + 1);
  parallel_for(bytes.size() / sizeof(Bits), 1 << 18, [&](int64_t begin, int64_t end) {
    std::byte* const out = bytes.data();
    const Bits* const values = table.data();
    for (int64_t first = begin; first < end; first += kDrawsPerHash) {
      uint64_t hash = mix(key + first * 0x9e3779b97f4a7c15);
      for (int64_t i = first; i < std::min(first + kDrawsPerHash, end); ++i, hash /= kTableSize) {
        std::memcpy(out + i * sizeof(Bits), &values[hash % kTableSize], sizeof(Bits));
      }
    }
  });
}

}  // namespace

Tensor::Tensor(TensorType type) : type_(std::move(type)), bytes_(zeros_for(type_)) {}

Tensor::Tensor(TensorType type, std::span<const double> values) : Tensor(std::move(type)) {
  if (std::ssize(values) != type_.elements()) {
    fail("tensor {} has {} elements, but {} values were given", to_string(type_), type_.elements(), values.size());
  }
  for (int64_t i = 0; i < std::ssize(values); ++i) set(i, values[i]);
}

Tensor Tensor::random(TensorType type, uint64_t seed, double deviation) {
  if (!std::isfinite(deviation)) fail("a random {} needs a finite deviation, not {}", to_string(type), deviation);
  Tensor tensor(std::move(type));
  host::encoding::dispatch(tensor.type_.dtype, [&]<class E>(E) {
    draw(tensor.bytes_, random_table<E>(tensor.type_.dtype, deviation), seed);
  });
  return tensor;
}

double Tensor::at(int64_t index) const {
  check_index(type_, index);
  return host::to_double(host::element_of(*this, index));
}

void Tensor::set(int64_t index, double value) {
  check_index(type_, index);
  host::set_element(*this, index, value);
}

}  // namespace fusemm
