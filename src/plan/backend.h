#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "plan/plan.h"
#include "plan/target.h"

namespace fusemm::plan {

/// The addresses of one run.
struct Bindings {
  std::span<void* const> buffers;  ///< By BufferId.
  void* scratch = nullptr;         ///< Holds anything; aligned to 256 bytes.
  void* state = nullptr;           ///< Zero before the launch and zero after it.
  void* stream = nullptr;
  /// Unless 0, the step runs over only its first so many rows, and touches nothing that only the others would. It is
  /// set only for a candidate that `takes_fewer_rows`, and a step with one batch, no experts and no grid maximum.
  int64_t rows = 0;
};

/// Enqueues one step. It never allocates, compiles or synchronizes, and may be called from several threads.
using Launcher = std::function<void(const Bindings&)>;

/// CUDA text that defines one `extern "C"` kernel.
struct KernelSource {
  std::string entry;
  std::string text;
};

/// One way to run a step. Its functions own copies of what they need.
struct Candidate {
  std::string kernel;  ///< Its name, then its configuration. Tuning records store this.
  double estimated_us = 0;
  int64_t scratch_bytes = 0;
  int64_t state_bytes = 0;
  /// Set where the token counts of a bucket have several kernels between them. Those are compiled together.
  bool serves_bucket = false;
  /// Why a faster kernel of the same back end could not be used, if that is so.
  std::string caveat;
  /// Set where the launcher honours any `Bindings::rows`.
  bool takes_fewer_rows = false;
  /// Set for generated kernels. Needs no GPU.
  std::function<KernelSource()> source;
  /// Compiles and loads on the current device. Throws an Error if a vendor's library turns the step down after all.
  std::function<Launcher()> load;
};

/// Candidates, the preferred one first, or else a reason that a user can act on.
struct Offer {
  std::vector<Candidate> candidates;
  std::string refusal;
  /// Finds a candidate by the start of its text, for a back end that has more than it lists.
  std::function<std::optional<Candidate>(std::string_view)> unlisted;

  /// Set where the back end could run the step, but its epilogue would not keep the graph's numerics.
  bool blames_epilogue = false;

  static Offer refuse(std::string reason) { return {{}, std::move(reason)}; }
  static Offer refuse_epilogue(std::string reason) { return {.refusal = std::move(reason), .blames_epilogue = true}; }
};

/// A step's part in programmatic dependent launch.
struct Pdl {
  /// Kernels are chosen by the first two alone, so a step gives the same bits anywhere in a run.
  bool is_on = true;
  /// The run has other matmuls. Its blocks then take whatever places those leave, and may crowd some SMs.
  bool has_neighbours = false;
  bool starts_early = true;    ///< It may start before the kernel ahead of it ends.
  bool triggers_early = true;  ///< It lets the next kernel do so.
};

struct Request {
  const Step& step;
  std::span<const Buffer> buffers;
  const Target& target;
  Pdl pdl;
  std::string_view kernel;  ///< The start of the name that the user asked for, if any.
  /// Every candidate must sum a row in one order, which is the same for all counts of rows and of requests.
  bool batch_invariant = false;
};

/// A back end is one function, `fusemm::<name>::offer`, declared in backends/<name>/backend.h. It needs no GPU.
using Backend = Offer (*)(const Request&);

}  // namespace fusemm::plan
