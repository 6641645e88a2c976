#include "compiler/explain/page.h"

#include <algorithm>
#include <bit>

#include "support/text.h"

namespace fusemm::compiler {
namespace {

constexpr std::size_t kValueWidth = 96;

/// The bytes of the printable character that starts `text`, or 0.
std::size_t printable_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return lead >= ' ' && lead != 0x7F ? 1 : 0;
  const auto length = static_cast<std::size_t>(std::countl_one(lead));
  if (lead < 0xC2 || lead > 0xF4 || length > text.size()) return 0;
  if (!std::ranges::all_of(text.substr(1, length - 1), [](char c) { return (c & 0xC0) == 0x80; })) return 0;
  const bool is_control = lead == 0xC2 && static_cast<unsigned char>(text[1]) < 0xA0;
  return is_control ? 0 : length;
}

}  // namespace

std::string printable(std::string_view text) {
  std::string clean;
  while (!text.empty()) {
    const std::size_t length = printable_length(text);
    clean += length > 0 ? text.substr(0, length) : text[0] == '\n' ? " " : "?";
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return clean;
}

void Page::line(std::string_view text) { text_ += printable(text) + '\n'; }

void Page::field(std::string_view label, std::string_view value) {
  for (std::string_view indent; !value.empty(); label = "", indent = "  ") {
    std::size_t end = value.size() <= kValueWidth ? value.size() : value.rfind(' ', kValueWidth);
    if (end == std::string_view::npos) end = std::min(value.find(' '), value.size());
    line(format("  {:<10}{}{}", label, indent, value.substr(0, end)));
    value.remove_prefix(std::min(end + 1, value.size()));
  }
}

void Page::fields(std::string_view label, std::span<const std::string> values) {
  for (const std::string& value : values) field(&value == values.data() ? label : "", value);
}

}  // namespace fusemm::compiler
