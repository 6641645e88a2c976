#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace fusemm {

/// An environment variable's value; nothing if it is unset or empty.
std::optional<std::string> environment(const char* name);

/// The non-empty parts of an environment variable, between any of the separators.
std::vector<std::string> environment_list(const char* name, std::string_view separators);

/// FUSEMM_CACHE_DIR, else "fusemm" in the XDG cache folder. It may not exist yet. Empty if the user has no home.
std::string cache_folder();

}  // namespace fusemm
