#pragma once

#include <optional>
#include <string>

#include "cuda/jit.h"

namespace fusemm::cuda {

/// Compiled kernels, one file each, shared by processes. It only saves time, so trouble with it is never an error.
class DiskCache {
 public:
  /// Keeps its files in `root`/kernels. An empty root keeps nothing.
  DiskCache(const std::string& root, int64_t limit_bytes);
  /// In cache_folder(), limited by FUSEMM_CACHE_LIMIT_MB.
  static DiskCache from_environment();

  /// Nothing if the entry is missing, damaged, of another version or not to be trusted.
  std::optional<Cubin> find(const std::string& key) const;
  /// Then deletes the entries that were used longest ago, until the rest are within the limit, and what killed
  /// writers have left.
  void store(const std::string& key, const Cubin& cubin) const;

  /// Why the folder is not used, if it is not.
  std::optional<std::string> problem() const;

 private:
  std::string path_of(const std::string& key) const;
  void trim() const;

  std::string root_;
  std::string folder_;
  int64_t limit_bytes_;
};

}  // namespace fusemm::cuda
