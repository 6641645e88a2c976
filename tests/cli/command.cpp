#include "tests/cli/command.h"

#include <sys/wait.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "support/files.h"
#include "support/text.h"

namespace fusemm::cli {

void CommandTest::SetUp() {
  folder_ = testing::TempDir() + "fusemm-cli-XXXXXX";
  ASSERT_NE(mkdtemp(folder_.data()), nullptr);
  write("job.hlo", read_file("examples/fp8_relu_amax.hlo"));
}

void CommandTest::TearDown() { std::filesystem::remove_all(folder_); }

Outcome CommandTest::fusemm(const std::string& words) const {
  const std::string line =
      format("{4} && cd '{0}' && FUSEMM_CACHE_DIR='{0}/cache' FUSEMM_TUNING_FILE= {1} '{2}' >out 2>err {3}", folder_,
             environment_, FUSEMM_COMMAND, words, prelude_);
  const int status = std::system(line.c_str());
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read("out"), read("err")};
}

std::string CommandTest::succeeds(const std::string& words) const {
  const Outcome outcome = fusemm(words);
  EXPECT_EQ(outcome.status, 0) << words << '\n' << outcome.out;
  EXPECT_EQ(outcome.err, "") << words;
  return outcome.out;
}

std::string CommandTest::fails(const std::string& words) const {
  const Outcome outcome = fusemm(words);
  EXPECT_EQ(outcome.status, 1) << words;
  EXPECT_THAT(outcome.err, testing::StartsWith("fusemm: ")) << words;
  EXPECT_EQ(std::ranges::count(outcome.err, '\n'), 1) << words << '\n' << outcome.err;
  return outcome.err;
}

void CommandTest::write(const std::string& name, const std::string& text) const {
  write_file_atomically(path(name), text);
}

std::string CommandTest::read(const std::string& name) const { return read_file(path(name)); }

bool CommandTest::exists(const std::string& name) const { return std::filesystem::exists(path(name)); }

}  // namespace fusemm::cli
