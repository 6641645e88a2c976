#pragma once

#include <span>
#include <string>
#include <string_view>

namespace fusemm {

/// Everything in a file or a pipe. Throws an Error naming the path and the cause.
std::string read_file(const std::string& path);

/// The file appears whole or not at all, and a link to it stays a link. A device, a pipe or an open descriptor such as
/// /dev/stdout is written to, never replaced. The folder must exist.
void write_file_atomically(const std::string& path, std::string_view bytes);
void write_file_atomically(const std::string& path, std::span<const std::string_view> pieces);

}  // namespace fusemm
