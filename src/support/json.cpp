#include "support/json.h"

#include <algorithm>

namespace fusemm {

JsonExtent measure_json(std::string_view text) {
  JsonExtent extent{.values = 1};
  int64_t depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '\\') ++i;
    if (c == '"') in_string = !in_string;
    if (in_string) continue;
    const bool opens = c == '[' || c == '{';
    if (opens) extent.depth = std::max(extent.depth, ++depth);
    if (opens || c == ',') ++extent.values;
    if (c == ']' || c == '}') --depth;
  }
  return extent;
}

}  // namespace fusemm
