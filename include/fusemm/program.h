#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fusemm/explain.h"
#include "fusemm/graph.h"
#include "fusemm/options.h"
#include "fusemm/tensor.h"
#include "fusemm/types.h"

namespace fusemm {

class Program;

/// A parameter or a result, as the caller's buffer must hold it.
struct BufferSpec {
  TensorType type;
  Layout layout;          ///< Its strides are spelled out.
  std::size_t bytes = 0;  ///< From the first element to the end of the last.
  bool constant = false;  ///< Read by `Program::pack`, and not by `Program::run`.
  bool by_token = false;  ///< It has a row for each token, and a run touches no row past `RunContext::tokens`.
  /// For a result that scatters into a parameter which has its layout and no other use: that parameter. Pass one
  /// address for both to update it in place. With two, `run` first copies all the parameter's bytes.
  std::optional<int> updates;

  /// The bytes of a buffer that holds `tensor`, which must have this type.
  std::vector<std::byte> encode(const Tensor& tensor) const;
  Tensor decode(std::span<const std::byte> buffer) const;
};

/// Constants that are packed together: all of Options::constants, or one of Options::weights.
struct WeightSpec {
  std::size_t packed_bytes = 0;
  std::string packing;  ///< As Program::packing. It depends on no other weight.
};

/// A program's constants in the form that its kernels read. Copies share the memory. Programs that differ only in
/// their token count accept the same handle. Keep one copy alive until the runs that use it have finished.
class PackedWeights {
 public:
  /// No weights, which is all that a program without constants needs.
  PackedWeights() = default;
  /// A handle for each of Options::weights, in their order, from whichever programs packed them. One may come twice.
  explicit PackedWeights(std::span<const PackedWeights> each);
  PackedWeights(std::initializer_list<PackedWeights> each) : PackedWeights(std::span(each)) {}

  std::size_t bytes() const;

 private:
  friend class Program;
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

/// What a run needs beside its tensors. The memory is the device's; on the CPU, the host's.
struct RunContext {
  void* stream = nullptr;  ///< A cudaStream_t or CUstream.
  PackedWeights weights;   ///< What `pack` returns, or a handle for each weight: {gate_up, down}.
  /// Aligned to 256 bytes. Holds anything, and nothing between runs.
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
  /// Aligned to 256 bytes. Zeroed once by the caller; every run leaves it zero. All programs on a stream may share it.
  void* state = nullptr;
  std::size_t state_bytes = 0;
  /// From 1 to `Program::tokens()`: compute only so many rows of the results. By default all.
  std::optional<std::int64_t> tokens;
};

/// A compiled graph. It is immutable, cheap to copy, and may be used from several threads at once.
class Program {
 public:
  /// Cpu or Cuda.
  Device device() const;
  const std::vector<BufferSpec>& parameters() const;
  const std::vector<BufferSpec>& results() const;
  const std::vector<WeightSpec>& weights() const;
  std::size_t workspace_bytes() const;
  std::size_t state_bytes() const;
  /// The leading dimension of all results, if a run can take fewer tokens than that. Otherwise 0.
  std::int64_t tokens() const;
  /// The kernels that were really loaded.
  const Explanation& explanation() const;

  /// Prepares the constants. `inputs` has a pointer for each parameter; those of the others may be null.
  /// It allocates, and waits for `stream`, so the constants may be freed once it returns.
  PackedWeights pack(std::span<const void* const> inputs, void* stream = nullptr) const;
  /// The same, into `packed_bytes()` of the caller's memory, aligned to 256 bytes on a GPU and to 16 on the CPU.
  /// The handle does not own it.
  PackedWeights pack_into(std::span<const void* const> inputs, void* memory, void* stream = nullptr) const;
  /// A handle to the caller's memory, which holds what `pack_into` wrote for a program with the same `packing()`.
  PackedWeights adopt(const void* memory) const;
  /// The same with an address for each of `weights()`.
  PackedWeights adopt(std::span<const void* const> memory) const;
  std::size_t packed_bytes() const;
  /// A digest of the packed form. Programs with the same one accept each other's weights. It may change in any release.
  const std::string& packing() const;
  /// The inverse of `pack` for one constant parameter. Throws unless packing kept all of it, in whatever order.
  /// Every bit comes back, but for those of a NaN. It compiles, allocates, and waits for `stream`.
  Tensor unpack(const PackedWeights& weights, int parameter, void* stream = nullptr) const;
  /// Whether `run` would take these weights.
  bool accepts(const PackedWeights& weights) const;

  /// Enqueues one run. It never allocates, compiles or synchronizes, so a CUDA graph can capture it.
  /// The pointers of constants and of empty tensors may be null. No output may overlap another buffer, unless it
  /// `updates` it.
  void run(std::span<const void* const> inputs, std::span<void* const> outputs, const RunContext& context) const;

  /// Uploads, packs, runs and downloads. For tests and tools.
  std::vector<Tensor> run(std::span<const Tensor> inputs) const;

 private:
  friend Program compile(const Graph& graph, const Options& options);
  struct Impl;
  explicit Program(std::shared_ptr<const Impl> impl) : impl_(std::move(impl)) {}
  std::shared_ptr<const Impl> impl_;
};

/// Plans a graph, compiles its kernels in parallel or finds them in the cache, and loads them.
Program compile(const Graph& graph, const Options& options = {});

/// Owns the workspace and the zeroed state of one stream. Copies share the memory.
class Workspace {
 public:
  explicit Workspace(const Program& program);
  /// Enough for any one of these programs, which are for one device.
  explicit Workspace(std::span<const Program> programs);

  RunContext context(void* stream = nullptr, PackedWeights weights = {}) const;

 private:
  struct Impl;
  std::shared_ptr<const Impl> impl_;
};

/// A generated kernel.
struct CompiledKernel {
  std::string name;    ///< Its entry point. Kernels may share one.
  std::string kernel;  ///< As in Explanation::Step.
  std::string source;
  std::string log;  ///< ptxas' report: registers, spills and warnings.
  std::string cubin;
  bool cached = false;
};

/// Fills the kernel cache, in parallel, and returns each distinct kernel. It needs no GPU if `options.target` is set.
std::vector<CompiledKernel> precompile(const Graph& graph, const Options& options = {},
                                       const ProgressCallback& progress = {});
/// The same for several graphs, such as one layer at each token count.
std::vector<CompiledKernel> precompile(std::span<const Graph> graphs, const Options& options = {},
                                       const ProgressCallback& progress = {});

}  // namespace fusemm
