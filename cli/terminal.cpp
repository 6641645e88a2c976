#include "cli/terminal.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include "support/text.h"

namespace fusemm::cli {
namespace {

constexpr int kBarWidth = 24;

bool bar_is_shown = false;

void erase_bar() {
  if (bar_is_shown) std::fputs("\r\033[K", stderr);
  bar_is_shown = false;
}

}  // namespace

void print(std::string_view text) {
  erase_bar();
  std::fwrite(text.data(), 1, text.size(), stdout);
  if (!text.ends_with('\n')) std::fputc('\n', stdout);
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) fail("cannot write the output: {}", std::strerror(errno));
}

void complain(std::string_view message) noexcept {
  erase_bar();
  std::fprintf(stderr, "fusemm: %.*s\n", static_cast<int>(message.size()), message.data());
}

void warn(std::span<const std::string> warnings) {
  for (const std::string& warning : warnings) complain("warning: " + warning);
}

void warn(const Explanation& explanation, const Options& options) {
  warn(explanation.warnings);
  const auto has_kernel = [&](const Explanation::Step& step) { return step.kernel.starts_with(options.kernel); };
  if (options.kernel.empty() || std::ranges::any_of(explanation.steps, has_kernel)) return;
  complain(
      format("warning: --kernel '{}' applies to no step. Attention's kernels start with 'attention'", options.kernel));
}

void show_progress(const Progress& progress) {
  static std::string last_activity;
  if (isatty(STDERR_FILENO) != 0) {
    erase_bar();
    const std::string done(kBarWidth * progress.done / std::max<std::int64_t>(progress.total, 1), '#');
    const std::string bar =
        format("[{:<{}}] {}/{} {}", done, kBarWidth, progress.done, progress.total, progress.activity);
    std::fputs(bar.c_str(), stderr);
    bar_is_shown = true;
  } else if (progress.activity != last_activity) {
    print(progress.activity + "...");
  }
  last_activity = progress.activity;
}

std::string counted(std::size_t count, std::string_view noun) {
  return format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace fusemm::cli
