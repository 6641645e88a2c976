#pragma once

#include <memory>
#include <unordered_set>
#include <vector>

#include "compiler/lowering.h"
#include "cuda/jit.h"

namespace fusemm::compiler {

/// Distinct generated kernels, to be compiled together.
class KernelBatch {
 public:
  struct Kernel {
    std::string kernel;  ///< The candidate's text.
    plan::KernelSource source;
    std::shared_ptr<const cuda::Cubin> cubin;  ///< Null if it did not compile.
    std::string failure;
  };

  /// Ignores a library's candidate, and a kernel that is already here.
  void add(const plan::Candidate& candidate);
  /// With the best candidate come the kernels for the rest of its bucket, even if a library is best here. These spares
  /// are only wanted in the cache, so `compile` neither counts nor returns them.
  void add_best(const Choice& choice);
  /// Compiles on all cores. A candidate's `load` then finds its kernel in the cache, or fails as it did here.
  std::vector<Kernel> compile(const plan::Target& target, const ProgressCallback& progress = {}) &&;

 private:
  std::vector<Kernel> kernels_, spares_;
  std::unordered_set<std::string> texts_, spare_texts_;
};

/// A best candidate that does not load gives way to the next contender.
plan::Launcher load_best(Job& job, Lowering& lowering);
/// One for each job. Their kernels compile in parallel.
std::vector<plan::Launcher> load_best_candidates(Lowering& lowering);

}  // namespace fusemm::compiler
