#include "cuda/nvrtc.h"

#include <nvrtc.h>

#include "cuda/driver.h"
#include "kernels/embedded.h"
#include "support/text.h"

namespace fusemm::cuda {
namespace {

using Version = std::pair<int, int>;

constexpr Version kOldest{12, 4}, kFirstWithCache{12, 9};

struct Nvrtc {
  Library library;
  FUSEMM_FUNCTION(nvrtcGetErrorString);
  FUSEMM_FUNCTION(nvrtcCreateProgram);
  FUSEMM_FUNCTION(nvrtcDestroyProgram);
  FUSEMM_FUNCTION(nvrtcCompileProgram);
  FUSEMM_FUNCTION(nvrtcGetProgramLogSize);
  FUSEMM_FUNCTION(nvrtcGetProgramLog);
  FUSEMM_FUNCTION(nvrtcGetCUBINSize);
  FUSEMM_FUNCTION(nvrtcGetCUBIN);
  Version version;
};

std::string text_of(const Version& version) { return format("{}.{}", version.first, version.second); }

Version version_of(const Library& library) {
  Version version;
  library.symbol<decltype(&nvrtcVersion)>("nvrtcVersion")(&version.first, &version.second);
  return version;
}

void require_recent(const Library& library) {
  if (const Version version = version_of(library); version < kOldest) {
    fail("{} is NVRTC {}, and fusemm needs {} or later", library.path(), text_of(version), text_of(kOldest));
  }
}

Nvrtc load_nvrtc() {
  Nvrtc api{Library(toolkit_files("nvrtc"), require_recent)};
  api.version = version_of(api.library);
  // NVRTC opens its built-ins by bare name, and does not look in its own folder.
  api.library.preload_neighbour("libnvrtc-builtins.so." + text_of(api.version));
  return api;
}

const Nvrtc& nvrtc() { return load_once<load_nvrtc>(); }

void check(nvrtcResult result) {
  if (result != NVRTC_SUCCESS) fail("NVRTC failed: {}", nvrtc().nvrtcGetErrorString(result));
}

Owned<nvrtcProgram> make_program(const plan::KernelSource& source, const Headers& replaced) {
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const kernels::Header& header : kernels::embedded_headers()) {
    if (replaced.contains(header.name)) continue;
    names.push_back(header.name);
    texts.push_back(header.text.data());
  }
  for (const auto& [name, text] : replaced) {
    names.push_back(name.c_str());
    texts.push_back(text.c_str());
  }
  nvrtcProgram program = nullptr;
  check(nvrtc().nvrtcCreateProgram(&program, source.text.c_str(), (source.entry + ".cu").c_str(),
                                   static_cast<int>(names.size()), texts.data(), names.data()));
  return {program, [](nvrtcProgram owned) { nvrtc().nvrtcDestroyProgram(&owned); }};
}

/// NVRTC hands out each result through two calls.
template <class GetSize, class GetBytes>
std::string fetch(nvrtcProgram program, GetSize get_size, GetBytes get_bytes) {
  std::size_t size = 0;
  check(get_size(program, &size));
  std::string bytes(size, '\0');
  check(get_bytes(program, bytes.data()));
  return bytes;
}

}  // namespace

const Library& nvrtc_library() { return nvrtc().library; }

std::string nvrtc_version() { return text_of(nvrtc().version); }

Cubin run_nvrtc(const plan::KernelSource& source, const std::vector<std::string>& flags, const Headers& replaced) {
  const Owned<nvrtcProgram> program = make_program(source, replaced);
  std::vector<const char*> options;
  for (const std::string& flag : flags) options.push_back(flag.c_str());
  // A hit in NVRTC's own cache comes without the report.
  if (nvrtc().version >= kFirstWithCache) options.push_back("--no-cache");
  const nvrtcResult result =
      nvrtc().nvrtcCompileProgram(program.get(), static_cast<int>(options.size()), options.data());

  std::string log = fetch(program.get(), nvrtc().nvrtcGetProgramLogSize, nvrtc().nvrtcGetProgramLog);
  std::erase(log, '\0');
  if (result != NVRTC_SUCCESS) {
    fail("NVRTC {} cannot compile the kernel {} ({}):\n{}", nvrtc_version(), source.entry,
         nvrtc().nvrtcGetErrorString(result), log);
  }
  return {.entry = source.entry,
          .code = fetch(program.get(), nvrtc().nvrtcGetCUBINSize, nvrtc().nvrtcGetCUBIN),
          .log = std::move(log)};
}

}  // namespace fusemm::cuda
