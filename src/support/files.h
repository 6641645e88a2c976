#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace fusemm {

/// Owns what `open` returned.
class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  bool is_open() const { return number_ >= 0; }
  int get() const { return number_; }

 private:
  int number_;
};

/// Reads a file or a pipe from its start. Throws an Error naming the path and the cause.
class FileReader {
 public:
  explicit FileReader(const std::string& path);

  /// The bytes still to come. Nothing for a pipe or a device, which cannot tell.
  std::optional<std::size_t> remaining() const;
  /// Fewer bytes only at the end. It takes memory as they arrive, so `most` need not be trusted.
  std::string read(std::size_t most);

  int descriptor() const { return descriptor_.get(); }

 private:
  std::string path_;
  Descriptor descriptor_;
};

/// Everything in a file or a pipe.
std::string read_file(const std::string& path);

/// The file appears whole or not at all, and a link to it stays a link. A device, a pipe or an open descriptor such as
/// /dev/stdout is written to, never replaced. The folder must exist. Without `permissions` a file keeps its own, and
/// a new one gets those that the umask allows.
void write_file_atomically(const std::string& path, std::string_view bytes, std::optional<unsigned> permissions = {});
void write_file_atomically(const std::string& path, std::span<const std::string_view> pieces,
                           std::optional<unsigned> permissions = {});

/// Makes the folders that are missing, for this user alone: the kernel cache distrusts one that others can write to.
void make_private_folders(const std::string& folder);

/// Whether a file of this name is one that `write_file_atomically` is writing, or was writing when it was killed.
bool is_unfinished_file(std::string_view name);

}  // namespace fusemm
