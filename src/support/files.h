#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace fusemm {

/// Reads a file or a pipe from its start. Throws an Error naming the path and the cause.
class FileReader {
 public:
  explicit FileReader(const std::string& path);
  FileReader(const FileReader&) = delete;
  FileReader& operator=(const FileReader&) = delete;
  ~FileReader();

  /// The bytes still to come. Nothing for a pipe or a device, which cannot tell.
  std::optional<std::size_t> remaining() const;
  /// Fewer bytes only at the end. It takes memory as they arrive, so `most` need not be trusted.
  std::string read(std::size_t most);

  int descriptor() const { return descriptor_; }

 private:
  std::string path_;
  int descriptor_;
};

/// Everything in a file or a pipe.
std::string read_file(const std::string& path);

/// The file appears whole or not at all, and a link to it stays a link. A device, a pipe or an open descriptor such as
/// /dev/stdout is written to, never replaced. The folder must exist. Without `permissions` a file keeps its own, and
/// a new one gets those that the umask allows.
void write_file_atomically(const std::string& path, std::string_view bytes, std::optional<unsigned> permissions = {});
void write_file_atomically(const std::string& path, std::span<const std::string_view> pieces,
                           std::optional<unsigned> permissions = {});

/// Whether a file of this name is one that `write_file_atomically` is writing, or was writing when it was killed.
bool is_unfinished_file(std::string_view name);

}  // namespace fusemm
