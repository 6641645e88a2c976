#pragma once

#include <span>
#include <string>
#include <string_view>

namespace fusemm::compiler {

/// Replaces control characters and broken UTF-8, so that a name from a user's program cannot steer a terminal.
std::string printable(std::string_view text);

/// Text for a terminal: lines, and labelled fields whose values line up and wrap.
class Page {
 public:
  void line(std::string_view text);
  /// Writes nothing for an empty value.
  void field(std::string_view label, std::string_view value);
  void fields(std::string_view label, std::span<const std::string> values);

  const std::string& text() const { return text_; }

 private:
  std::string text_;
};

}  // namespace fusemm::compiler
