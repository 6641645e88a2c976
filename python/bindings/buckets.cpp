#include "buckets.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "support/integers.h"

namespace fusemm::python {
namespace {

using Sizes = std::span<const int64_t>;

constexpr int64_t kBucketsPerOctave = 8;  // At least.

int64_t product_of(Sizes sizes) { return std::reduce(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies<>()); }

/// The distance between the rows that the first `rank` dimensions count, if it is even and they lie apart. Otherwise 0.
int64_t pitch_of(Sizes shape, Sizes strides, std::size_t rank) {
  int64_t pitch = 0, rows = 1, reach = 0;
  for (std::size_t i = rank; i-- > 0; rows *= shape[i]) {
    if (rows == 1) pitch = strides[i];
    if (shape[i] > 1 && strides[i] != rows * pitch) return 0;
  }
  for (std::size_t i = rank; i < shape.size(); ++i) reach += (shape[i] - 1) * strides[i];
  return reach < pitch ? pitch : 0;
}

}  // namespace

int64_t top_of_bucket(int64_t tokens) {
  // One more row of tiles can mean one more wave, and so another best kernel, until the waves are many.
  constexpr int64_t kTileRows = 128;
  const auto octave = static_cast<int64_t>(std::bit_floor<std::uint64_t>(tokens));
  return round_up(tokens, std::max({int64_t{1}, std::min(octave / kBucketsPerOctave, kTileRows), octave / 32}));
}

std::optional<Bucket> bucket_of(const Signature& signature, std::span<const int> declared) {
  if (declared.empty() || declared[0] < 0 || signature.shape_of(declared[0]).size() < 2) return std::nullopt;
  const Sizes first = signature.shape_of(declared[0]);
  const Sizes counts = first.first(first.size() - 1);
  const int64_t tokens = product_of(counts);
  if (tokens <= 2 * kBucketsPerOctave) return std::nullopt;
  Bucket bucket{.tokens = tokens, .rank = counts.size()};
  for (const int tensor : declared) {
    if (tensor < 0) continue;
    const Sizes shape = signature.shape_of(tensor);
    if (product_of(shape) == 1) continue;
    const bool has_rows = shape.size() >= bucket.rank && std::ranges::equal(shape.first(bucket.rank), counts);
    if (!has_rows || pitch_of(shape, signature.strides_of(tensor), bucket.rank) == 0) return std::nullopt;
    bucket.tensors.push_back(tensor);
  }
  return bucket;
}

std::string key_of(const Signature& signature, const std::optional<Bucket>& bucket) {
  std::string key;
  key.reserve(signature.key.size() + sizeof(int64_t) * (signature.sizes.size() + 2));
  const auto append = [&](Sizes sizes) { key.append(reinterpret_cast<const char*>(sizes.data()), sizes.size_bytes()); };
  append(std::array<int64_t, 2>{bucket ? top_of_bucket(bucket->tokens) : 0, std::ssize(signature.key)});
  key += signature.key;
  for (int tensor = 0; tensor < std::ssize(signature.tensors); ++tensor) {
    const Sizes shape = signature.shape_of(tensor), strides = signature.strides_of(tensor);
    const std::size_t counted = bucket && std::ranges::count(bucket->tensors, tensor) != 0 ? bucket->rank : 0;
    // No size is negative, so this tells a tensor with a row for each token from any other.
    if (counted != 0) append(std::array{-pitch_of(shape, strides, counted)});
    append(shape.subspan(counted));
    append(strides.subspan(counted));
  }
  return key;
}

}  // namespace fusemm::python
