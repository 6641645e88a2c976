#include "support/environment.h"

#include <cstdlib>

namespace fusemm {

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::vector<std::string> environment_list(const char* name, std::string_view separators) {
  const std::string text = environment(name).value_or("");
  std::vector<std::string> parts;
  for (std::size_t begin = text.find_first_not_of(separators); begin != std::string::npos;) {
    const std::size_t end = text.find_first_of(separators, begin);
    parts.push_back(text.substr(begin, end - begin));
    begin = text.find_first_not_of(separators, end);
  }
  return parts;
}

std::string cache_folder() {
  if (const auto folder = environment("FUSEMM_CACHE_DIR")) return *folder;
  // The XDG specification says to ignore a relative path.
  if (const auto xdg = environment("XDG_CACHE_HOME"); xdg && xdg->starts_with('/')) return *xdg + "/fusemm";
  if (const auto home = environment("HOME")) return *home + "/.cache/fusemm";
  return {};
}

}  // namespace fusemm
