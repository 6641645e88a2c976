#include "compiler/kernels.h"

#include <mutex>
#include <utility>

#include "fusemm/graph.h"
#include "fusemm/program.h"
#include "ir/public.h"
#include "support/parallel.h"
#include "support/text.h"

namespace fusemm {
namespace compiler {
namespace {

void add_new(const plan::Candidate& candidate, std::vector<KernelBatch::Kernel>& kernels,
             std::unordered_set<std::string>& texts) {
  if (!candidate.source) return;
  KernelBatch::Kernel kernel{.kernel = candidate.kernel};
  try {
    kernel.source = candidate.source();
    if (!texts.insert(kernel.source.text).second) return;
  } catch (const Error& error) {
    kernel.failure = error.what();
  }
  kernels.push_back(std::move(kernel));
}

}  // namespace

void KernelBatch::add(const plan::Candidate& candidate) { add_new(candidate, kernels_, texts_); }

void KernelBatch::add_best(const Choice& choice) {
  add(choice.best().candidate);
  for (const plan::Candidate* candidate : choice.rest_of_bucket()) add_new(*candidate, spares_, spare_texts_);
}

std::vector<KernelBatch::Kernel> KernelBatch::compile(const plan::Target& target, const ProgressCallback& progress) && {
  std::erase_if(spares_, [&](const Kernel& spare) { return texts_.contains(spare.source.text); });
  Progress status{.activity = "compiling", .total = std::ssize(kernels_)};
  std::mutex status_mutex;
  if (progress && status.total > 0) progress(status);
  parallel_for(status.total + std::ssize(spares_), 1, [&](int64_t index, int64_t /*end*/) {
    const bool is_spare = index >= std::ssize(kernels_);
    Kernel& kernel = is_spare ? spares_[index - kernels_.size()] : kernels_[index];
    try {
      if (kernel.failure.empty()) kernel.cubin = cuda::compile(kernel.source, target);
    } catch (const Error& error) {
      kernel.failure = error.what();
    }
    if (is_spare) return;
    const std::scoped_lock lock(status_mutex);
    ++status.done;
    if (progress) progress(status);
  });
  return std::move(kernels_);
}

plan::Launcher load_best(Job& job, Lowering& lowering) {
  for (bool has_warned = false;;) {
    const plan::Candidate& candidate = job.choice.best().candidate;
    try {
      return candidate.load();
    } catch (const Error& error) {
      // A library may turn a step down at this point, but our own kernels should not.
      if (candidate.source && !std::exchange(has_warned, true)) {
        lowering.warnings.push_back(
            format("{} did not load for {}: {}", candidate.kernel, job.description, error.what()));
      }
      job.choice.drop_best(error.what());
      require_contender(job, lowering.platform);
    }
  }
}

std::vector<plan::Launcher> load_best_candidates(Lowering& lowering) {
  KernelBatch batch;
  for (const Job& job : lowering.jobs) batch.add_best(job.choice);
  std::move(batch).compile(lowering.platform.target);

  // Loading stays on this thread, whose CUDA context is the caller's.
  std::vector<plan::Launcher> launchers;
  for (Job& job : lowering.jobs) launchers.push_back(load_best(job, lowering));
  return launchers;
}

}  // namespace compiler

std::vector<CompiledKernel> precompile(std::span<const Graph> graphs, const Options& options,
                                       const ProgressCallback& progress) {
  const compiler::Platform platform = compiler::platform_to_plan_for(options);
  compiler::KernelBatch batch;
  for (const Graph& graph : graphs) {
    const compiler::Lowering lowering = compiler::lower(ir_of(graph), options, platform);
    for (const compiler::Job& job : lowering.jobs) batch.add_best(job.choice);
  }
  std::vector<CompiledKernel> kernels;
  for (auto& [kernel, source, cubin, failure] : std::move(batch).compile(platform.target, progress)) {
    if (!cubin) fail("cannot compile {}: {}", kernel, failure);
    kernels.push_back({source.entry, kernel, source.text, cubin->log, cubin->code, cubin->from_cache});
  }
  return kernels;
}

std::vector<CompiledKernel> precompile(const Graph& graph, const Options& options, const ProgressCallback& progress) {
  return precompile(std::span(&graph, 1), options, progress);
}

}  // namespace fusemm
