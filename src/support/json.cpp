#include "support/json.h"

#include <nlohmann/json.hpp>

namespace fusemm {

/// A SAX handler. Returning false stops the parser.
struct JsonCounter {
  int64_t values_left;
  int nesting = 0;

  bool count() { return --values_left >= 0; }
  bool null() { return count(); }
  bool boolean(bool) { return count(); }
  bool number_integer(int64_t) { return count(); }
  bool number_unsigned(uint64_t) { return count(); }
  bool number_float(double, const std::string&) { return count(); }
  bool string(std::string&) { return count(); }
  bool binary(nlohmann::json::binary_t&) { return count(); }
  bool key(std::string&) { return true; }
  bool start_array(std::size_t) { return ++nesting <= kMaxJsonNesting && count(); }
  bool start_object(std::size_t size) { return start_array(size); }
  bool end_array() { return --nesting >= 0; }
  bool end_object() { return end_array(); }
  bool parse_error(std::size_t, const std::string&, const std::exception&) { return false; }
};

JsonLimit exceeded_json_limit(std::string_view text, int64_t max_values) {
  JsonCounter counter{.values_left = max_values};
  nlohmann::json::sax_parse(text, &counter);
  if (counter.nesting > kMaxJsonNesting) return JsonLimit::Nesting;
  return counter.values_left < 0 ? JsonLimit::Values : JsonLimit::None;
}

}  // namespace fusemm
