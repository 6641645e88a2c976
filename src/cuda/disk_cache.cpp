#include "cuda/disk_cache.h"

#include <grp.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <filesystem>
#include <vector>

#include "cuda/library.h"
#include "support/environment.h"
#include "support/files.h"
#include "support/sha256.h"
#include "support/text.h"

namespace fusemm::cuda {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kExtension = ".kernel";
constexpr int kDefaultLimitMegabytes = 256;
constexpr std::size_t kLargestEntry = 64 << 20;
// A file that has been unfinished for this long has lost its writer.
constexpr std::chrono::minutes kLongestWrite{10};

// An entry is a header of fixed length, then the kernel's name, a zero byte, the log, a zero byte and the cubin.
// The checksum covers the key too, so that an entry under the wrong name counts as damaged.
std::string header_of(const std::string& key, const std::string& body) {
  return format("fusemm kernel 1\n{}\n", sha256(key + body));
}

std::string encode(const std::string& key, const Cubin& cubin) {
  const std::string body = cubin.entry + '\0' + cubin.log + '\0' + cubin.code;
  return header_of(key, body) + body;
}

std::optional<Cubin> decode(const std::string& key, const std::string& file) {
  const std::string body = file.substr(std::min(file.size(), header_of("", "").size()));
  if (!file.starts_with(header_of(key, body))) return std::nullopt;
  const std::size_t log = body.find('\0') + 1;
  const std::size_t code = body.find('\0', log) + 1;
  return Cubin{.entry = body.substr(0, log - 1),
               .code = body.substr(code),
               .log = body.substr(log, code - 1 - log),
               .from_cache = true};
}

// Systems with a umask of 002 give each user a group of the same name, with no other member.
bool is_private_group(gid_t id) {
  std::array<char, 4096> user_text, group_text;
  passwd user{}, *has_user = nullptr;
  group entry{}, *has_group = nullptr;
  getpwuid_r(geteuid(), &user, user_text.data(), user_text.size(), &has_user);
  getgrgid_r(id, &entry, group_text.data(), group_text.size(), &has_group);
  if (has_user == nullptr || has_group == nullptr) return false;
  const std::string_view name = user.pw_name;
  for (char** member = entry.gr_mem; *member != nullptr; ++member) {
    if (*member != name) return false;
  }
  return user.pw_gid == id && entry.gr_name == name;
}

/// An entry is code that we will run, so only this user and root may be able to change it.
bool others_can_write(const struct stat& status) {
  return (status.st_uid != geteuid() && status.st_uid != 0) || (status.st_mode & S_IWOTH) != 0 ||
         ((status.st_mode & S_IWGRP) != 0 && !is_private_group(status.st_gid));
}

// It judges the file that it has opened, since the path may lead to another by then.
std::string read_trusted(const std::string& path) {
  FileReader file(path);
  struct stat status{};
  if (fstat(file.descriptor(), &status) != 0 || others_can_write(status)) fail("other users can write to {}", path);
  return file.read(kLargestEntry);
}

}  // namespace

DiskCache::DiskCache(const std::string& root, int64_t limit_bytes)
    : root_(root), folder_(root + "/kernels"), limit_bytes_(limit_bytes) {}

DiskCache DiskCache::from_environment() {
  int megabytes = kDefaultLimitMegabytes;
  if (const auto text = environment("FUSEMM_CACHE_LIMIT_MB")) {
    const char* end = text->data() + text->size();
    const auto [rest, error] = std::from_chars(text->data(), end, megabytes);
    if (error != std::errc() || rest != end || megabytes < 0)
      fail("FUSEMM_CACHE_LIMIT_MB is '{}', not a count of megabytes", *text);
  }
  return {cache_folder(), int64_t{megabytes} << 20};
}

std::optional<std::string> DiskCache::problem() const {
  if (root_.empty()) return "there is no home folder; set FUSEMM_CACHE_DIR";
  for (const std::string& folder : {root_, folder_}) {
    if (struct stat status{}; stat(folder.c_str(), &status) == 0 && others_can_write(status))
      return format("other users can write to {}", folder);
  }
  return std::nullopt;
}

std::optional<Cubin> DiskCache::find(const std::string& key) const {
  const std::string path = path_of(key);
  std::error_code ignored;
  if (problem() || !fs::is_regular_file(path, ignored)) return std::nullopt;
  std::string file;
  if (failure_of([&] { file = read_trusted(path); })) return std::nullopt;
  fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);  // Marks it as used, for trim().
  return decode(key, file);
}

void DiskCache::store(const std::string& key, const Cubin& cubin) const {
  if (problem()) return;
  make_private_folders(folder_);
  constexpr mode_t kPermissions = S_IRUSR | S_IWUSR | S_IRGRP | S_IROTH;  // Whatever the umask, find() must trust it.
  failure_of([&] { write_file_atomically(path_of(key), encode(key, cubin), kPermissions); });
  trim();
}

std::string DiskCache::path_of(const std::string& key) const { return format("{}/{}{}", folder_, key, kExtension); }

void DiskCache::trim() const {
  struct Entry {
    fs::file_time_type used;
    int64_t bytes;
    fs::path path;
  };
  std::vector<Entry> entries;
  std::error_code error;
  for (fs::directory_iterator file(folder_, error), end; !error && file != end; file.increment(error)) {
    std::error_code vanished;
    const auto bytes = static_cast<int64_t>(file->file_size(vanished));
    const fs::file_time_type used = file->last_write_time(vanished);
    if (vanished || bytes < 0) continue;
    if (file->path().extension() == kExtension) entries.push_back({used, bytes, file->path()});
    if (is_unfinished_file(file->path().filename().native()) && used + kLongestWrite < fs::file_time_type::clock::now())
      fs::remove(file->path(), vanished);
  }
  std::ranges::sort(entries, std::greater(), &Entry::used);
  int64_t total = 0;
  for (const Entry& entry : entries) {
    total += entry.bytes;
    if (total > limit_bytes_) fs::remove(entry.path, error);
  }
}

}  // namespace fusemm::cuda
