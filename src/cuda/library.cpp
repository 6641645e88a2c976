#include "cuda/library.h"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <mutex>

#include "support/environment.h"
#include "support/text.h"

namespace fusemm::cuda {
namespace {

namespace fs = std::filesystem;

constexpr int kOpenMode = RTLD_LAZY | RTLD_LOCAL | RTLD_NODELETE;

/// The active environments, and the installation that holds the first python3 on PATH.
std::vector<fs::path> python_prefixes() {
  std::vector<fs::path> prefixes;
  for (const char* variable : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    if (const auto prefix = environment(variable)) prefixes.emplace_back(*prefix);
  }
  for (const std::string& folder : environment_list("PATH", ":")) {
    const fs::path python = fs::path(folder) / "python3";
    // A relative entry would let the working directory supply a library.
    if (python.is_relative() || access(python.c_str(), X_OK) != 0) continue;
    prefixes.push_back(python.parent_path().parent_path());
    break;
  }
  return prefixes;
}

void add_python_packages(const fs::path& prefix, std::vector<std::string>& folders) {
  std::error_code error;
  for (fs::directory_iterator entry(prefix / "lib", error), end; !error && entry != end; entry.increment(error)) {
    if (!entry->path().filename().string().starts_with("python3")) continue;
    for (const char* site : {"site-packages", "dist-packages"}) {
      std::ranges::copy(package_folders(entry->path() / site / "nvidia"), std::back_inserter(folders));
    }
  }
}

auto& host_folders() {
  static auto& host = *new Guarded<std::vector<std::string>>;
  return host;
}

}  // namespace

std::vector<std::string> package_folders(const std::string& nvidia) {
  std::vector<std::string> folders;
  // CUDA 13's packages share a folder, and CUDA 12's have one each.
  for (const char* package : {"cu13", "cublas", "cuda_nvrtc", "cudnn"}) {
    const fs::path folder = fs::path(nvidia) / package / "lib";
    if (access(folder.c_str(), X_OK) == 0) folders.push_back(folder);
  }
  return folders;
}

void prefer_library_folders(std::vector<std::string> folders) {
  const std::scoped_lock lock(host_folders().mutex);
  host_folders().value = std::move(folders);
}

std::vector<std::string> library_folders() {
  std::vector<std::string> folders = environment_list("FUSEMM_LIBRARY_PATH", ":");
  {
    const std::scoped_lock lock(host_folders().mutex);
    std::ranges::copy(host_folders().value, std::back_inserter(folders));
  }
  folders.emplace_back();
  for (const auto& toolkit : {environment("CUDA_HOME"), environment("CUDA_PATH"), {"/usr/local/cuda"}}) {
    if (toolkit) folders.insert(folders.end(), {*toolkit + "/lib64", *toolkit + "/lib"});
  }
  for (const fs::path& prefix : python_prefixes()) add_python_packages(prefix, folders);
  return folders;
}

Library::Library(const std::vector<std::string>& files, const std::function<void(const Library&)>& vet) {
  std::optional<std::string> first_problem;
  for (const std::string& folder : library_folders()) {
    for (const std::string& file : files) {
      const fs::path path = fs::path(folder) / file;
      handle_ = dlopen(path.c_str(), kOpenMode);
      std::optional<std::string> problem;
      if (handle_ != nullptr) {
        if (vet) problem = failure_of([&] { vet(*this); });
        if (!problem) return;
      } else if (const std::string cause = dlerror(); !folder.empty() && access(path.c_str(), F_OK) == 0) {
        problem = format("{} cannot be loaded: {}", file, cause);
      }
      if (!first_problem) first_problem = problem;
    }
  }
  if (first_problem) throw Error(*first_problem);
  fail("{} was not found; install it, or name its folder in FUSEMM_LIBRARY_PATH", join(files, " or "));
}

std::string Library::path() const {
  const link_map* map = nullptr;
  return dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0 ? map->l_name : "";
}

void Library::preload_neighbour(const std::string& file) const {
  dlopen(fs::path(path()).replace_filename(file).c_str(), kOpenMode);
}

void* Library::find(const char* name) const { return dlsym(handle_, name); }

void* Library::address_of(const char* name) const {
  void* address = find(name);
  if (address == nullptr) fail("{} is too old: it lacks {}", path(), name);
  return address;
}

}  // namespace fusemm::cuda
