#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <type_traits>
#include <variant>
#include <vector>

#include "fusemm/error.h"

namespace fusemm::cuda {

/// One of NVIDIA's shared libraries. It is never closed, so its functions outlive every static destructor.
class Library {
 public:
  /// Takes the first of `files` in the first of library_folders() that has one, unless `vet` throws an Error for it.
  /// Throws an Error that says what to do if there is none.
  explicit Library(const std::vector<std::string>& files, const std::function<void(const Library&)>& vet = {});

  /// Throws if the library is too old to have it.
  template <class Pointer>
  Pointer symbol(const char* name) const {
    return reinterpret_cast<Pointer>(address_of(name));
  }

  /// Null if the library is too old to have it.
  template <class Pointer>
  Pointer optional_symbol(const char* name) const {
    return reinterpret_cast<Pointer>(find(name));
  }

  std::string path() const;
  /// Opens a file of the same folder, if it is there, for this library to find later by its bare name.
  void preload_neighbour(const std::string& file) const;

 private:
  void* find(const char* name) const;
  void* address_of(const char* name) const;

  void* handle_ = nullptr;
};

/// Where libraries are looked for, in order. The empty name stands for the dynamic linker's own search.
std::vector<std::string> library_folders();

/// The folders that hold libraries, under the folder called "nvidia" of NVIDIA's Python packages.
std::vector<std::string> package_folders(const std::string& nvidia);
/// Has these searched before the system's: an interpreter's frameworks expect the libraries that came with them.
void prefer_library_folders(std::vector<std::string> folders);

inline constexpr const char* kCudnnFile = "libcudnn.so.9";

/// A member of a function table that begins with `Library library`. NVIDIA's headers turn some names into versioned
/// ones by macro, so the name is expanded before it is quoted.
#define FUSEMM_FUNCTION(name) decltype(&::name) name = library.symbol<decltype(&::name)>(FUSEMM_QUOTE(name))
#define FUSEMM_OPTIONAL_FUNCTION(name) decltype(&::name) name = library.optional_symbol<decltype(&::name)>(#name)
#define FUSEMM_QUOTE(text) #text

/// Calls `kLoad` once in a process. Every call returns its result, which is never destroyed, or throws its Error.
template <auto kLoad>
const auto& load_once() {
  using Outcome = std::variant<decltype(kLoad()), std::string>;
  static const Outcome* const kOutcome = [] {
    try {
      return new Outcome(std::in_place_index<0>, kLoad());
    } catch (const Error& error) {
      return new Outcome(std::in_place_index<1>, error.what());
    }
  }();
  if (kOutcome->index() == 1) throw Error(std::get<1>(*kOutcome));
  return std::get<0>(*kOutcome);
}

/// A value and its lock. Those of a whole process are never destroyed, since threads may use them while it exits.
template <class T>
struct Guarded {
  std::mutex mutex;
  T value;
};

/// The message of the Error that `action` throws, if it throws one.
template <class Action>
std::optional<std::string> failure_of(const Action& action) {
  try {
    action();
    return std::nullopt;
  } catch (const Error& error) {
    return error.what();
  }
}

/// Owns a handle of a C library; copies share it. A failure to destroy it, as at process exit, is ignored.
template <class Handle>
class Owned {
 public:
  Owned() = default;
  template <class Destroy>
  Owned(Handle handle, Destroy destroy) : handle_(handle, destroy) {}

  Handle get() const { return handle_.get(); }

 private:
  std::shared_ptr<std::remove_pointer_t<Handle>> handle_;
};

}  // namespace fusemm::cuda
