#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tensors.h"

// Which calls share a program though their token counts differ.

namespace fusemm::python {

/// A program is planned for at most an eighth more tokens than it gets.
std::int64_t top_of_bucket(std::int64_t tokens);

/// The tokens of one call.
struct Bucket {
  std::int64_t tokens = 0;
  std::size_t rank = 0;      ///< How many leading dimensions count them.
  std::vector<int> tensors;  ///< Those that have a row for each, by their position among the call's tensors.
};

/// `declared` has the position of each tensor that may have a row for each token, or -1 where there is none. All but
/// the last dimension of the first count the tokens. Gives nothing unless the count shares its bucket, and each tensor
/// is a single element or has evenly spaced rows, one after another.
std::optional<Bucket> bucket_of(const Signature& signature, std::span<const int> declared);

/// Equal for the calls that one program serves: those of a bucket, or without one those of these very sizes.
std::string key_of(const Signature& signature, const std::optional<Bucket>& bucket);

}  // namespace fusemm::python
