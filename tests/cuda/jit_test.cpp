#include "cuda/jit.h"

#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <chrono>
#include <csignal>
#include <filesystem>
#include <future>

#include "cuda/info.h"
#include "support/environment.h"
#include "support/files.h"
#include "support/sha256.h"
#include "support/text.h"

#ifndef FUSEMM_CPU_ONLY
#include "cuda/disk_cache.h"
#include "cuda/library.h"
#endif

namespace fusemm::cuda {
namespace {

namespace fs = std::filesystem;
using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

/// Sets or unsets a variable until the end of the scope.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::optional<std::string>& value) : name_(name), old_(environment(name)) {
    put(value);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { put(old_); }

 private:
  void put(const std::optional<std::string>& value) { value ? setenv(name_, value->c_str(), 1) : unsetenv(name_); }

  const char* name_;
  std::optional<std::string> old_;
};

TEST(Sha256, MatchesTheStandardsExamples) {
  EXPECT_EQ(sha256(""), "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
  EXPECT_EQ(sha256("abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq"),
            "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1");
  EXPECT_EQ(sha256(std::string(1000000, 'a')), "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0");
}

TEST(CacheFolder, FollowsTheEnvironment) {
  const ScopedVariable home("HOME", "/home/user");
  const ScopedVariable unset("FUSEMM_CACHE_DIR", std::nullopt);
  const ScopedVariable relative("XDG_CACHE_HOME", "cache");
  EXPECT_EQ(cache_folder(), "/home/user/.cache/fusemm");
  const ScopedVariable xdg("XDG_CACHE_HOME", "/cache");
  EXPECT_EQ(cache_folder(), "/cache/fusemm");
  const ScopedVariable own("FUSEMM_CACHE_DIR", "/own");
  EXPECT_EQ(cache_folder(), "/own");
}

TEST(LibraryInfo, GivesAVersionOrAReason) {
  ASSERT_FALSE(library_info().empty());
  for (const LibraryInfo& info : library_info()) EXPECT_NE(info.version.empty(), info.problem.empty()) << info.name;
}

#ifndef FUSEMM_CPU_ONLY

/// Starts a process that exits with 0 if `work` returns true.
pid_t start_process(const std::function<bool()>& work) {
  const pid_t child = fork();
  if (child < 0) fail("cannot fork");
  if (child > 0) return child;
  bool holds = false;
  failure_of([&] { holds = work(); });
  _exit(holds ? 0 : 1);
}

bool succeeds(pid_t child) {
  int status = 0;
  return waitpid(child, &status, 0) == child && status == 0;
}

class InFolder : public ::testing::Test {
 protected:
  ~InFolder() override { fs::remove_all(folder); }

  static std::string make_folder() {
    std::string name = fs::temp_directory_path() / "fusemm_test_XXXXXX";
    if (mkdtemp(name.data()) == nullptr) fail("cannot make {}", name);
    return name;
  }

  std::vector<fs::path> entries() const {
    std::error_code missing;
    return {fs::directory_iterator(folder + "/kernels", missing), {}};
  }

  const std::string folder = make_folder();
};

using Loader = InFolder;

TEST_F(Loader, LooksInOrder) {
  const std::string package = folder + "/lib/python3.12/site-packages/nvidia/cudnn/lib";
  fs::create_directories(package);
  fs::create_directories(folder + "/bin");
  write_file_atomically(folder + "/bin/python3", "");
  fs::permissions(folder + "/bin/python3", fs::perms::owner_all);
  const ScopedVariable path("PATH", "/nowhere:" + folder + "/bin");
  const ScopedVariable first("FUSEMM_LIBRARY_PATH", "/one::/two");
  const ScopedVariable toolkit("CUDA_HOME", "/toolkit");

  const std::vector<std::string> folders = library_folders();
  EXPECT_THAT(std::vector(folders.begin(), folders.begin() + 4),
              ::testing::ElementsAre("/one", "/two", "", "/toolkit/lib64"));
  EXPECT_THAT(folders, Contains("/usr/local/cuda/lib64"));
  EXPECT_EQ(folders.back(), package);
}

TEST_F(Loader, SaysWhatIsMissingOrBroken) {
  const ScopedVariable path("FUSEMM_LIBRARY_PATH", folder);
  const auto open = [] { return Library({"libfusemm_test.so"}); };
  EXPECT_THAT(open,
              ThrowsMessage<Error>(HasSubstr("was not found; install it, or name its folder in FUSEMM_LIBRARY_PATH")));
  write_file_atomically(folder + "/libfusemm_test.so", "not a library");
  EXPECT_THAT(open, ThrowsMessage<Error>(HasSubstr("cannot be loaded: " + folder)));
  EXPECT_THAT([] { Library({"libm.so.6"}).symbol<void (*)()>("cuInit"); },
              ThrowsMessage<Error>(HasSubstr("lacks cuInit")));
}

TEST_F(Loader, PassesOverWhatIsMissingOrUnfit) {
  const auto needs_cosine = [](const Library& library) { library.symbol<void (*)()>("cos"); };
  EXPECT_THAT(Library({"libfusemm_test.so", "libc.so.6", "libm.so.6"}, needs_cosine).path(), HasSubstr("libm"));
  EXPECT_THAT([&] { Library({"libc.so.6"}, needs_cosine); }, ThrowsMessage<Error>(HasSubstr("lacks cos")));
}

class Disk : public InFolder {
 protected:
  const Cubin cubin{.entry = "entry", .code = std::string("co\0de", 5) + std::string(1000, 'x'), .log = "a\nlog"};
  const DiskCache cache{folder, 1 << 20};
};

TEST_F(Disk, ReturnsWhatWasStored) {
  EXPECT_FALSE(cache.find("key"));
  cache.store("key", cubin);
  const Cubin found = cache.find("key").value();
  EXPECT_EQ(std::tie(found.entry, found.code, found.log), std::tie(cubin.entry, cubin.code, cubin.log));
  EXPECT_TRUE(found.from_cache);
  EXPECT_EQ(entries().size(), 1);
}

TEST_F(Disk, IgnoresDamagedEntries) {
  cache.store("key", cubin);
  const std::string path = entries().at(0);
  const std::string whole = read_file(path);
  const auto changed_at = [&](std::size_t position) { return std::string(whole).replace(position, 1, "?"); };
  for (const std::string& damaged : {std::string(), whole.substr(0, 20), whole.substr(0, whole.size() - 1), whole + 'x',
                                     changed_at(14), changed_at(500)}) {
    write_file_atomically(path, damaged);
    EXPECT_FALSE(cache.find("key"));
  }
  cache.store("key", cubin);
  EXPECT_TRUE(cache.find("key"));
  fs::rename(path, folder + "/kernels/other.kernel");
  EXPECT_FALSE(cache.find("other"));
}

TEST_F(Disk, DistrustsWhatOthersCanWrite) {
  cache.store("key", cubin);
  for (const fs::path& path : {fs::path(folder), fs::path(folder) / "kernels", entries().at(0)}) {
    fs::permissions(path, fs::perms::others_write, fs::perm_options::add);
    EXPECT_FALSE(cache.find("key")) << path;
    EXPECT_EQ(cache.problem().has_value(), fs::is_directory(path));
    fs::permissions(path, fs::perms::others_write, fs::perm_options::remove);
    EXPECT_TRUE(cache.find("key")) << path;
  }
}

TEST_F(Disk, DistrustsASharedGroupAndAnotherOwner) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can give a file away";
  constexpr uid_t kNobody = 65534;
  cache.store("key", cubin);
  for (const fs::path& path : {fs::path(folder), entries().at(0)}) {
    fs::permissions(path, fs::perms::group_write, fs::perm_options::add);
    EXPECT_TRUE(cache.find("key")) << path << " is in the user's own group";
    ASSERT_EQ(chown(path.c_str(), 0, kNobody), 0);
    EXPECT_TRUE(succeeds(start_process([&] { return setegid(kNobody) == 0 && !cache.find("key"); }))) << path;
    ASSERT_EQ(chown(path.c_str(), kNobody, 0), 0);
    EXPECT_FALSE(cache.find("key")) << path;
    ASSERT_EQ(chown(path.c_str(), 0, 0), 0);
  }
}

TEST_F(Disk, AWriterThatIsKilledLeavesNothingWrongAndNothingForLong) {
  const auto unfinished = [&] {
    std::vector<fs::path> paths = entries();
    std::erase_if(paths, [](const fs::path& path) { return !is_unfinished_file(path.filename().native()); });
    return paths;
  };
  cache.store("key", cubin);
  const pid_t writer = start_process([&] {
    for (int i = 0; i < 1'000'000; ++i) cache.store("key", cubin);
    return false;
  });
  int status = 0;
  do {
    kill(writer, SIGCONT);
    usleep(200);
    kill(writer, SIGSTOP);
    ASSERT_TRUE(waitpid(writer, &status, WUNTRACED) == writer && WIFSTOPPED(status));
  } while (unfinished().empty());
  kill(writer, SIGKILL);
  EXPECT_FALSE(succeeds(writer));
  EXPECT_EQ(cache.find("key").value().code, cubin.code);

  cache.store("key", cubin);
  ASSERT_EQ(unfinished().size(), 1) << "for all that others know, it is still being written";
  fs::last_write_time(unfinished()[0], fs::file_time_type::clock::now() - std::chrono::hours(1));
  cache.store("key", cubin);
  EXPECT_THAT(entries(), ::testing::ElementsAre(folder + "/kernels/key.kernel"));
}

TEST_F(Disk, ProcessesThatEvictEachOthersEntriesNeverReadAWrongOne) {
  const DiskCache small(folder, 4000);
  std::vector<pid_t> children(8);
  for (int child = 0; child < 8; ++child) {
    children[child] = start_process([&] {
      for (int i = child; i < child + 20; ++i) {
        const std::string key = std::to_string(i % 7);
        const std::optional<Cubin> found = small.find(key);
        if (found && found->code != key + cubin.code) return false;
        if (!found) small.store(key, {.entry = "entry", .code = key + cubin.code});
      }
      return true;
    });
  }
  for (const pid_t child : children) EXPECT_TRUE(succeeds(child));
  EXPECT_THAT(entries().size(), ::testing::AllOf(::testing::Gt(0), ::testing::Le(3)));
}

TEST_F(Disk, DropsWhatWasUsedLongestAgo) {
  const DiskCache small(folder, 2500);
  small.store("first", cubin);
  small.store("second", cubin);
  write_file_atomically(folder + "/kernels/notes.txt", std::string(5000, 'x'));
  for (const fs::path& path : entries()) fs::last_write_time(path, fs::last_write_time(path) - std::chrono::hours(1));
  EXPECT_TRUE(small.find("first"));
  small.store("third", cubin);
  EXPECT_TRUE(small.find("first"));
  EXPECT_FALSE(small.find("second"));
  EXPECT_TRUE(small.find("third"));
  EXPECT_TRUE(fs::exists(folder + "/kernels/notes.txt"));
}

TEST_F(Disk, RejectsABadLimit) {
  const ScopedVariable limit("FUSEMM_CACHE_LIMIT_MB", "1G");
  EXPECT_THAT(DiskCache::from_environment, ThrowsMessage<Error>(HasSubstr("FUSEMM_CACHE_LIMIT_MB is '1G'")));
}

class Jit : public InFolder {
 protected:
  void SetUp() override {
    if (const LibraryInfo nvrtc = library_info().at(1); !nvrtc.problem.empty()) GTEST_SKIP() << nvrtc.problem;
  }

  /// The folder's name makes it new to the cache in memory.
  plan::KernelSource source(const std::string& value = "1") const {
    return {"store", format("// {}\nextern \"C\" __global__ void store(int* out) {{ *out = {}; }}", folder, value)};
  }
  int64_t compilations() const { return compilation_count() - count_at_start; }

  const ScopedVariable cache_dir{"FUSEMM_CACHE_DIR", folder};
  const plan::Target hopper = plan::target_named("sm_90");
  const int64_t count_at_start = compilation_count();
};

TEST_F(Jit, CompilesOnceAndReportsRegisters) {
  const auto cubin = compile(source(), hopper);
  EXPECT_THAT(cubin->code, ::testing::StartsWith("\177ELF"));
  EXPECT_THAT(cubin->log, ::testing::AllOf(HasSubstr("sm_90a"), HasSubstr("registers"), HasSubstr("0 bytes spill")));
  EXPECT_FALSE(cubin->from_cache);
  EXPECT_EQ(compile(source(), hopper), cubin);
  EXPECT_EQ(compilations(), 1);
}

TEST_F(Jit, AnotherProcessFindsItOnDisk) {
  EXPECT_EXIT(_exit(compile(source(), hopper)->from_cache ? 1 : 0), ::testing::ExitedWithCode(0), "");
  EXPECT_TRUE(compile(source(), hopper)->from_cache);
  EXPECT_EQ(compilations(), 0);
}

TEST_F(Jit, EightProcessesShareAColdCache) {
  std::vector<pid_t> children(8);
  for (int child = 0; child < 8; ++child) {
    children[child] = start_process([&] {
      write_file_atomically(format("{}/{}", folder, child), compile(source(format("{}", child % 2)), hopper)->code);
      return true;
    });
  }
  for (const pid_t child : children) EXPECT_TRUE(succeeds(child));
  for (int child = 0; child < 8; ++child) {
    EXPECT_EQ(read_file(format("{}/{}", folder, child)), compile(source(format("{}", child % 2)), hopper)->code);
  }
  EXPECT_EQ(compilations(), 0);
  EXPECT_EQ(entries().size(), 2);
}

TEST_F(Jit, AReadOnlyCacheIsStillRead) {
  EXPECT_TRUE(succeeds(start_process([&] { return !compile(source(), hopper)->from_cache; })));
  const std::string kernels = folder + "/kernels";
  for (const std::string& path : {folder, kernels}) chmod(path.c_str(), 0555);
  EXPECT_TRUE(succeeds(start_process([&] {
    if (geteuid() == 0 && seteuid(65534) != 0) return false;  // Nothing is read-only to root.
    return compile(source(), hopper)->from_cache && compile(source("2"), hopper)->code.starts_with("\177ELF");
  })));
  EXPECT_EQ(entries().size(), 1);
  for (const std::string& path : {folder, kernels}) chmod(path.c_str(), 0700);
}

TEST_F(Jit, WorksWithoutRoomForTheEntry) {
  EXPECT_TRUE(succeeds(start_process([&] {
    const rlimit room{100, 100};
    return setrlimit(RLIMIT_FSIZE, &room) == 0 && compile(source(), hopper)->code.starts_with("\177ELF");
  })));
  EXPECT_TRUE(entries().empty());
}

TEST_F(Jit, ReplacesATruncatedEntry) {
  EXPECT_EXIT(_exit(compile(source(), hopper)->from_cache ? 1 : 0), ::testing::ExitedWithCode(0), "");
  fs::resize_file(entries().at(0), 200);
  EXPECT_FALSE(compile(source(), hopper)->from_cache);
  EXPECT_GT(fs::file_size(entries().at(0)), 200);
}

TEST_F(Jit, SourceTargetAndFlagsAreInTheKey) {
  compile(source(), hopper);
  compile(source("2"), hopper);
  EXPECT_THAT(compile(source(), plan::target_named("sm_80"))->log, HasSubstr("sm_80"));
  const ScopedVariable flags("FUSEMM_NVRTC_FLAGS", " -DVALUE=3  -lineinfo");
  compile(source(), hopper);
  compile(source("VALUE"), hopper);
  EXPECT_EQ(compilations(), 5);
  EXPECT_EQ(entries().size(), 5);
}

TEST_F(Jit, ConcurrentRequestsCompileEachSourceOnce) {
  std::vector<std::future<std::shared_ptr<const Cubin>>> results;
  results.reserve(8);
  for (int i = 0; i < 8; ++i)
    results.push_back(
        std::async(std::launch::async, [this, i] { return compile(source(format("{}", i % 2)), hopper); }));
  for (int i = 0; i < 8; ++i) EXPECT_EQ(results[i].get(), compile(source(format("{}", i % 2)), hopper));
  EXPECT_EQ(compilations(), 2);
}

TEST_F(Jit, WorksWhereNothingCanBeWritten) {
  write_file_atomically(folder + "/file", "");
  const ScopedVariable blocked("FUSEMM_CACHE_DIR", folder + "/file/cache");
  EXPECT_FALSE(compile(source(), hopper)->code.empty());
}

TEST_F(Jit, AnErrorCarriesTheLogAndIsNotCached) {
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_THAT([&] { compile(source("nonsense"), hopper); },
                ThrowsMessage<Error>(HasSubstr("\"nonsense\" is undefined")));
  }
  EXPECT_TRUE(entries().empty());
}

#endif

}  // namespace
}  // namespace fusemm::cuda
