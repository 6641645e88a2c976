#pragma once

#include <span>
#include <string>
#include <string_view>

#include "fusemm/explain.h"
#include "fusemm/options.h"

namespace fusemm::cli {

/// Writes to standard output, ending the line if `text` does not. Throws if it cannot.
void print(std::string_view text);

/// Writes "fusemm: MESSAGE" to standard error.
void complain(std::string_view message) noexcept;
void warn(std::span<const std::string> warnings);
/// Of its own warnings, and of a --kernel that no step has.
void warn(const Explanation& explanation, const Options& options);

/// On a terminal, a bar on standard error that the next output replaces. Elsewhere, one line for each activity.
void show_progress(const Progress& progress);

/// "1 step", "2 steps".
std::string counted(std::size_t count, std::string_view noun);

}  // namespace fusemm::cli
