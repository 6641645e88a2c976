#include "cuda/info.h"

#include <unistd.h>

#include "cli/commands.h"
#include "cli/terminal.h"
#include "cuda/device.h"
#include "fusemm/tune.h"
#include "support/environment.h"
#include "support/text.h"

namespace fusemm::cli {
namespace {

void print_row(std::string_view label, std::string_view text) { print(format("{:<13}{}", label, text)); }

std::string describe_device() {
  if (const auto reason = cuda::unavailable_reason()) return format("none, so programs run on the CPU: {}", *reason);
  const plan::Target target = cuda::current_target();
  return format("{} ({}), {} SMs, {} MiB of L2", target.gpu, target.name(), target.sm_count, target.l2_bytes >> 20);
}

}  // namespace

std::string version() { return "fusemm " FUSEMM_VERSION; }

void info_command(const Arguments& /*arguments*/) {
  print(version());
  print_row("GPU", describe_device());
  for (const cuda::LibraryInfo& library : cuda::library_info()) {
    print_row(library.name, library.problem.empty() ? format("{} at {}", library.version, library.path)
                                                    : format("unavailable: {}", library.problem));
  }
  const auto problem = cuda::kernel_cache_problem();
  print_row("cache", cache_folder() + (problem ? format(" (no kernels are kept: {})", *problem) : ""));
  const std::string records = tuning_file();
  print_row("tuning file", records + (access(records.c_str(), F_OK) == 0 ? "" : " (none yet)"));
}

}  // namespace fusemm::cli
