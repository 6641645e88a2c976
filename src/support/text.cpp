#define FMT_HEADER_ONLY
#include "support/text.h"

#include <fmt/format.h>

namespace fusemm::detail {

std::string format_arguments(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

}  // namespace fusemm::detail
