#pragma once

#include <cstdint>
#include <string_view>

namespace fusemm {

/// Far deeper than any of our files nest.
constexpr int kMaxJsonNesting = 16;

struct JsonExtent {
  int64_t depth = 0;
  int64_t values = 0;  ///< An empty list or object counts twice.
};

/// Measures a text without allocating. A parser spends far more memory on a level or a value than its one byte.
JsonExtent measure_json(std::string_view text);

}  // namespace fusemm
