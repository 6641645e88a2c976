#pragma once

#include <gmock/gmock.h>

#include <string>

namespace fusemm::cli {

struct Outcome {
  int status = 0;
  std::string out, err;
};

/// Runs the built command in a scratch folder, which holds the main job as job.hlo and has a cache of its own.
class CommandTest : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  /// `words` go through the shell.
  Outcome fusemm(const std::string& words) const;
  /// Expects status 0 and a silent standard error. Returns the standard output.
  std::string succeeds(const std::string& words) const;
  /// Expects status 1 and one line on standard error, which it returns.
  std::string fails(const std::string& words) const;

  std::string path(const std::string& name) const { return folder_ + "/" + name; }
  void write(const std::string& name, const std::string& text) const;
  std::string read(const std::string& name) const;
  bool exists(const std::string& name) const;

  /// What the shell runs before the command, such as `ulimit`.
  std::string prelude_ = "true";
  /// By default the command sees no GPU, so that it behaves alike on every machine.
  std::string environment_ = "CUDA_VISIBLE_DEVICES=-1";

 private:
  std::string folder_;
};

/// Matches a text that has all of these in it.
template <class... Parts>
auto Mentions(const Parts&... parts) {
  return testing::AllOf(testing::HasSubstr(parts)...);
}

}  // namespace fusemm::cli
