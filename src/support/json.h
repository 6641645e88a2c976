#pragma once

#include <cstdint>
#include <string_view>

namespace fusemm {

/// Far deeper than any of our files nest.
constexpr int kMaxJsonNesting = 16;

enum class JsonLimit { None, Nesting, Values };

/// The first limit that a text exceeds before its end or its first syntax error. It builds no tree, as a tree spends
/// far more memory on a level or a value than its one byte of text.
JsonLimit exceeded_json_limit(std::string_view text, int64_t max_values = INT64_MAX);

}  // namespace fusemm
