#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>

#include "fusemm/error.h"

namespace fusemm {
namespace detail {

// fmt's implementation is compiled once, behind this function; including it everywhere doubles the build time.
std::string format_arguments(fmt::string_view pattern, fmt::format_args arguments);

struct Format {
  template <class... Args>
  std::string operator()(fmt::format_string<const Args&...> pattern, const Args&... arguments) const {
    return format_arguments(pattern, fmt::make_format_args(arguments...));
  }
};

}  // namespace detail

/// fmt::format. An object, so that argument-dependent lookup never finds std::format beside it.
inline constexpr detail::Format format;

/// Throws an Error with the formatted message.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<const Args&...> pattern, const Args&... arguments) {
  throw Error(format(pattern, arguments...));
}

template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::string joined;
  std::string_view gap;
  for (const auto& item : items) {
    joined += format("{}{}", gap, item);
    gap = separator;
  }
  return joined;
}

}  // namespace fusemm
