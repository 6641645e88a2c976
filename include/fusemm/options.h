#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "fusemm/types.h"

namespace fusemm {

enum class Device : std::uint8_t {
  Auto,  ///< The GPU if there is one, else the CPU.
  Cpu,
  Cuda,  ///< The device of the calling thread's CUDA context, or device 0. An error without a GPU.
};

/// How a graph is compiled. Set fields by name: later releases add more.
struct Options {
  Device device = Device::Auto;
  /// An architecture such as "sm_90", a GPU such as "h20", or "cpu". With it, `explain` and `precompile` need no GPU.
  /// `compile` and `tune` accept it only if its architecture is the device's, and plan for the device.
  std::string target;
  /// The parameters that are weights, which `Program::pack` prepares once.
  std::vector<int> constants;
  /// "native", "cublaslt", "cudnn" or "cpu": use it for every matmul, or fail with its reason.
  std::string backend;
  /// The start of a kernel's text, such as "portable" or "tiled 128x256": use such a kernel for every matmul, or fail.
  /// One that starts with "attention" is for the attention steps instead.
  std::string kernel;
  /// Overrides how every FP8 matmul is summed. Other matmuls keep the graph's precision.
  std::optional<Precision> precision;
  /// Where cuDNN may be chosen: 0 nowhere, 1 on Blackwell and later, 2 on Ampere and later. `backend` overrides it.
  int cudnn_fusion_level = 0;
  /// Fail if any work of a run is left outside the matmul, attention and route steps.
  bool strict = false;
  /// Programmatic dependent launch (PDL): let a kernel start while the one before it ends.
  bool overlap = true;
  /// Let that also happen between a run and the kernels before and after it. Turn it off where those may write the
  /// packed weights, or may read a result before their dependent-launch wait.
  bool overlap_neighbours = true;
  /// Prefer the kernels that `tune` has recorded to the cost model's.
  bool use_tuning_records = true;
  /// In place of `constants`: the parameters of each weight, such as {{1, 2}, {3, 4}} for two with codes and scales.
  /// Each weight has packed memory of its own, which any program accepts that lists its parts in the same order and
  /// uses them in the same way.
  std::vector<std::vector<int>> weights;
  /// Give a row the same bits whatever the token count, its place and the other rows or requests are. Only fusemm's
  /// own kernels run, and tuning records are not used.
  bool batch_invariant = false;
};

/// How far a long job has come.
struct Progress {
  std::string activity;  ///< Such as "compiling" or "timing step 1 of 3".
  std::int64_t done = 0;
  std::int64_t total = 0;
};

/// May be called from any thread, but from one at a time. An exception from it stops the job and is passed on.
using ProgressCallback = std::function<void(const Progress&)>;

}  // namespace fusemm
