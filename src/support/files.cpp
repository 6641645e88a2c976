#include "support/files.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <filesystem>
#include <optional>
#include <system_error>

#include "support/text.h"

namespace fusemm {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kUnfinishedPrefix = ".fusemm-", kUnfinishedSuffix = ".tmp";

[[noreturn]] void fail_to(std::string_view action, const std::string& path, int code = errno) {
  fail("cannot {} {}: {}", action, path, std::generic_category().message(code));
}

bool write_all(const Descriptor& file, std::span<const std::string_view> pieces) {
  for (std::string_view rest : pieces) {
    while (!rest.empty()) {
      const ssize_t written = ::write(file.get(), rest.data(), rest.size());
      if (written < 0 && errno != EINTR) return false;
      if (written > 0) rest.remove_prefix(written);
    }
  }
  return true;
}

// The regular file, present or not, that `path` leads to. Nothing if it leads to something that must not be replaced.
std::optional<fs::path> replaceable_file(fs::path path) {
  constexpr int kMaxLinks = 40;
  std::error_code ignored;  // Opening the path reports the same trouble.
  for (int links = 0; links < kMaxLinks; ++links) {
    const fs::file_status status = fs::symlink_status(path, ignored);
    if (!fs::exists(status) || fs::is_regular_file(status)) return path;
    // The links under /proc stand for open descriptors, even when those are regular files.
    const fs::path folder = path.parent_path();
    if (!fs::is_symlink(status) || fs::canonical(folder, ignored).native().starts_with("/proc/")) break;
    path = folder / fs::read_symlink(path, ignored);
  }
  return std::nullopt;
}

// Writing past `ulimit -f` would kill the process.
bool exceeds_size_limit(std::span<const std::string_view> pieces) {
  std::size_t bytes = 0;
  for (const std::string_view piece : pieces) bytes += piece.size();
  rlimit limit{};
  return ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur;
}

int create_beside(const fs::path& target, mode_t permissions, fs::path& created) {
  static std::atomic<unsigned> counter;
  while (true) {
    created = target.parent_path() / format("{}{}-{}{}", kUnfinishedPrefix, ::getpid(), counter++, kUnfinishedSuffix);
    const int number = ::open(created.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, permissions);
    if (number >= 0 || errno != EEXIST) return number;
  }
}

}  // namespace

Descriptor::~Descriptor() {
  if (is_open()) ::close(number_);
}

FileReader::FileReader(const std::string& path) : path_(path), descriptor_(::open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (!descriptor_.is_open()) fail_to("read", path);
}

std::optional<std::size_t> FileReader::remaining() const {
  struct stat status{};
  if (::fstat(descriptor(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  return std::max<off_t>(status.st_size - ::lseek(descriptor(), 0, SEEK_CUR), 0);
}

std::string FileReader::read(std::size_t most) {
  std::string contents;
  contents.reserve(std::min(most, remaining().value_or(0)));
  std::array<char, 1 << 16> buffer;
  while (contents.size() < most) {
    const ssize_t count = ::read(descriptor(), buffer.data(), std::min(buffer.size(), most - contents.size()));
    if (count == 0) break;
    if (count < 0 && errno != EINTR) fail_to("read", path_);
    if (count > 0) contents.append(buffer.data(), count);
  }
  return contents;
}

std::string read_file(const std::string& path) { return FileReader(path).read(SIZE_MAX); }

void write_file_atomically(const std::string& path, std::string_view bytes, std::optional<unsigned> permissions) {
  write_file_atomically(path, std::span(&bytes, 1), permissions);
}

void write_file_atomically(const std::string& path, std::span<const std::string_view> pieces,
                           std::optional<unsigned> permissions) {
  const std::optional<fs::path> target = replaceable_file(path);
  if (!target) {
    const Descriptor device(::open(path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC));
    if (!device.is_open() || !write_all(device, pieces)) fail_to("write", path);
    return;
  }

  if (exceeds_size_limit(pieces)) fail_to("write", path, EFBIG);
  if (struct stat old{}; !permissions && ::stat(target->c_str(), &old) == 0) permissions = old.st_mode & ACCESSPERMS;
  fs::path temporary;
  const Descriptor file(create_beside(*target, permissions.value_or(DEFFILEMODE), temporary));
  if (!file.is_open()) fail_to("write", path);
  if (permissions) ::fchmod(file.get(), *permissions);
  if (!write_all(file, pieces) || ::fsync(file.get()) != 0 || ::rename(temporary.c_str(), target->c_str()) != 0) {
    const int code = errno;
    ::unlink(temporary.c_str());
    fail_to("write", path, code);
  }
}

void make_private_folders(const std::string& folder) {
  fs::path prefix;
  for (const fs::path& part : fs::path(folder)) ::mkdir((prefix /= part).c_str(), S_IRWXU);
}

bool is_unfinished_file(std::string_view name) {
  return name.starts_with(kUnfinishedPrefix) && name.ends_with(kUnfinishedSuffix);
}

}  // namespace fusemm
