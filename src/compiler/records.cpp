#include "compiler/records.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <mutex>
#include <nlohmann/json.hpp>

#include "fusemm/tune.h"
#include "support/environment.h"
#include "support/files.h"
#include "support/json.h"
#include "support/text.h"

namespace fusemm {
namespace compiler {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

constexpr int kVersion = 1;
constexpr std::size_t kLargestFile = 16 << 20;  // About 40,000 records.

Records parse(const std::string& text, const std::string& path) {
  if (exceeded_json_limit(text) == JsonLimit::Nesting) fail("the tuning file {} is damaged: it nests too deeply", path);
  Records records;
  try {
    const auto file = nlohmann::json::parse(text);
    const auto version = file.at("version").get<double>();
    if (version != kVersion) {
      fail("the tuning file {} has version {}, and this release reads version {}", path, version, kVersion);
    }
    for (const auto& entry : file.at("records").get_ref<const nlohmann::json::array_t&>()) {
      if (!entry.at("bucket").is_number_integer()) fail("the tuning file {} is damaged: a bucket is not whole", path);
      records[{entry.at("card"), entry.at("signature"), entry.at("bucket")}] = {entry.at("backend"), entry.at("kernel"),
                                                                                entry.at("us")};
    }
  } catch (const nlohmann::json::parse_error& error) {
    fail("the tuning file {} is damaged: it is not JSON at byte {}", path, error.byte);
  } catch (const nlohmann::json::exception& error) {
    const std::string_view message = error.what();  // After a code in brackets.
    fail("the tuning file {} is damaged: {}", path, message.substr(message.find(' ') + 1));
  }
  return records;
}

// A record to a line, so that files compare and merge well as text.
std::string to_text(const Records& records) {
  std::vector<std::string> lines;
  for (const auto& [key, record] : records) {
    const Json entry{{"card", key.gpu},         {"signature", key.signature},
                     {"bucket", key.bucket},    {"backend", record.backend},
                     {"kernel", record.kernel}, {"us", std::round(record.us * 100) / 100}};
    lines.push_back(entry.dump(-1, ' ', false, Json::error_handler_t::replace));
  }
  return format("{{\"version\": {}, \"records\": [\n{}\n]}}\n", kVersion, join(lines, ",\n"));
}

int open_lock_file(const std::string& path) {
  const int number = ::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  // Another user's lock file may be read-only, and on a local disk that is enough.
  return number < 0 && errno == EACCES && ::access(path.c_str(), R_OK) == 0 ? ::open(path.c_str(), O_CLOEXEC) : number;
}

/// Holds a lock file, against threads and processes alike. The system frees it if the process dies.
class FileLock {
 public:
  explicit FileLock(const std::string& path) : file_(open_lock_file(path)) {
    while (!file_.is_open() || ::flock(file_.get(), LOCK_EX) != 0) {
      if (!file_.is_open() || errno != EINTR) fail("cannot lock {}: {}", path, std::generic_category().message(errno));
    }
  }

 private:
  Descriptor file_;
};

}  // namespace

std::shared_ptr<const Records> read_records(const std::string& path) {
  struct stat status{};
  const bool exists = ::stat(path.c_str(), &status) == 0;
  if (exists && !S_ISREG(status.st_mode)) fail("the tuning file {} is not a regular file", path);
  if (!exists || status.st_size == 0) return std::make_shared<Records>();
  if (status.st_size > kLargestFile) fail("the tuning file {} is larger than {} MiB", path, kLargestFile >> 20);
  std::string text = read_file(path);

  // Every new token count reads the file, and parsing it would cost more than planning.
  static std::mutex mutex;
  static std::string last_text;
  static std::shared_ptr<const Records> last_records;
  const std::scoped_lock lock(mutex);
  if (!last_records || text != last_text) {
    last_records = std::make_shared<Records>(parse(text, path));
    last_text = std::move(text);
  }
  return last_records;
}

void add_records(const std::string& path, const Records& records) {
  if (path.empty()) fail("there is no folder for the tuning file; set FUSEMM_CACHE_DIR or FUSEMM_TUNING_FILE");
  make_private_folders(fs::path(path).parent_path());
  std::error_code error;
  const fs::path real_path = fs::weakly_canonical(path, error);  // All links to one file share its lock.
  const FileLock lock((error ? path : real_path.string()) + ".lock");

  Records merged = records;
  const std::shared_ptr<const Records> older = read_records(path);
  merged.insert(older->begin(), older->end());
  const std::string text = to_text(merged);
  if (text.size() > kLargestFile) fail("the tuning file {} would be larger than {} MiB", path, kLargestFile >> 20);
  write_file_atomically(path, text);
}

}  // namespace compiler

std::string tuning_file() {
  if (const auto path = environment("FUSEMM_TUNING_FILE")) return *path;
  const std::string folder = cache_folder();
  return folder.empty() ? "" : folder + "/tuning.json";
}

}  // namespace fusemm
