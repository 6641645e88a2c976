// Of fusemm/program.h and explain.h. Addresses and streams cross as integers.

#include "fusemm/program.h"

#include <map>
#include <mutex>
#include <set>

#include "bindings.h"
#include "casters.h"
#include "compiler/kernels.h"
#include "compiler/static_layout.h"
#include "cuda/jit.h"
#include "ir/public.h"
#include "launch.h"

namespace fusemm::python {
namespace {

using namespace nb::literals;
using Address = std::uintptr_t;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void* pointer(Address address) { return reinterpret_cast<void*>(address); }

std::vector<void*> pointers(const std::vector<Address>& addresses) {
  std::vector<void*> all;
  std::ranges::transform(addresses, std::back_inserter(all), pointer);
  return all;
}

std::vector<std::size_t> sizes_of(const std::vector<BufferSpec>& specs) {
  std::vector<std::size_t> sizes;
  std::ranges::transform(specs, std::back_inserter(sizes), &BufferSpec::bytes);
  return sizes;
}

std::vector<std::optional<int>> updated_parameters(const Program& program) {
  std::vector<std::optional<int>> indices;
  std::ranges::transform(program.results(), std::back_inserter(indices), &BufferSpec::updates);
  return indices;
}

std::vector<bool> by_token_of(const std::vector<BufferSpec>& specs) {
  std::vector<bool> flags;
  std::ranges::transform(specs, std::back_inserter(flags), &BufferSpec::by_token);
  return flags;
}

void make_options(Options* options, Device device, const std::string& target, const std::vector<int>& constants,
                  const std::vector<std::vector<int>>& weights, const std::string& backend, const std::string& kernel,
                  std::optional<Precision> precision, bool strict, bool overlap, bool overlap_neighbours,
                  bool use_tuning_records, bool batch_invariant) {
  new (options) Options{.device = device,
                        .target = target,
                        .constants = constants,
                        .backend = backend,
                        .kernel = kernel,
                        .precision = precision,
                        .strict = strict,
                        .overlap = overlap,
                        .overlap_neighbours = overlap_neighbours,
                        .use_tuning_records = use_tuning_records,
                        .weights = weights,
                        .batch_invariant = batch_invariant};
}

nb::bytearray unpack(const Program& program, Address packed, int parameter, Address stream) {
  const Tensor tensor = [&] {
    const nb::gil_scoped_release released;
    return program.unpack(program.adopt(pointer(packed)), parameter, pointer(stream));
  }();
  return nb::bytearray(tensor.bytes().data(), tensor.bytes().size());
}

compiler::Lowering lower_for(const Graph& graph, const Options& options) {
  return compiler::lower(ir_of(graph), options, compiler::platform_to_plan_for(options));
}

/// Program::packing, without compiling and so for any target.
std::string packing_of(const Graph& graph, const Options& options) {
  return compiler::StaticLayout(lower_for(graph, options)).whole.packing;
}

/// Gathers the distinct generated kernels of many graphs, to compile them all at once. For one thread at a time.
class KernelSet {
 public:
  /// Returns a number for each kernel of the graph's bucket. Where a library leads, it counts the kernel that would
  /// have run instead, since that may lead at the next token count.
  std::vector<std::size_t> add(const Graph& graph, const Options& options) {
    const compiler::Lowering lowering = lower_for(graph, options);
    std::vector<std::size_t> hashes;
    for (const compiler::Job& job : lowering.jobs) {
      const compiler::Choice& choice = job.choice;
      std::vector<const plan::Candidate*> candidates = choice.rest_of_bucket();
      candidates.push_back(&(choice.is_tuned() ? choice.best() : choice.contenders().front()).candidate);
      for (const plan::Candidate* candidate : candidates) {
        if (!candidate->source) continue;
        hashes.push_back(std::hash<std::string>()(candidate->source().text));
        const std::scoped_lock lock(mutex_);  // Several threads may plan at once.
        Batch& batch = batches_[lowering.platform.target.name()];
        batch.target = lowering.platform.target;
        if (batch.hashes.insert(hashes.back()).second) batch.kernels.add(*candidate);
      }
    }
    return hashes;
  }

  /// A kernel that does not compile is left for the call that needs it, which falls back or says why.
  void compile(nb::handle progress) {
    const auto report = [&](const Progress& status) {
      const nb::gil_scoped_acquire acquired;
      progress(status.done, status.total);
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
    };
    const nb::gil_scoped_release released;
    for (auto& [name, batch] : std::exchange(batches_, {})) std::move(batch.kernels).compile(batch.target, report);
  }

 private:
  struct Batch {
    plan::Target target;
    std::set<std::size_t> hashes;
    compiler::KernelBatch kernels;
  };
  std::mutex mutex_;
  std::map<std::string, Batch> batches_;  // By architecture.
};

}  // namespace

void bind_program(nb::module_& module) {
  nb::class_<Options>(module, "Options")
      .def("__init__", make_options, nb::kw_only(), "device"_a = "auto", "target"_a = "",
           "constants"_a = std::vector<int>(), "weights"_a = std::vector<std::vector<int>>(), "backend"_a = "",
           "kernel"_a = "", "precision"_a = nb::none(), "strict"_a = false, "overlap"_a = true,
           "overlap_neighbours"_a = true, "use_tuning_records"_a = true, "batch_invariant"_a = false);

  nb::class_<Explanation>(module, "Explanation")
      .def("text", &Explanation::text)
      .def("json", &Explanation::json)
      .def_ro("warnings", &Explanation::warnings);

  nb::class_<WeightSpec>(module, "WeightSpec")
      .def_ro("packed_bytes", &WeightSpec::packed_bytes)
      .def_ro("packing", &WeightSpec::packing);

  nb::class_<Program>(module, "Program")
      .def_prop_ro("weights", &Program::weights)
      .def_prop_ro("parameter_bytes", [](const Program& program) { return sizes_of(program.parameters()); })
      .def_prop_ro("tokens", &Program::tokens)
      .def_prop_ro("parameters_by_token", [](const Program& program) { return by_token_of(program.parameters()); })
      .def_prop_ro("updated_parameters", updated_parameters)
      .def_prop_ro("workspace_bytes", &Program::workspace_bytes)
      .def_prop_ro("packed_bytes", &Program::packed_bytes)
      .def_prop_ro("packing", &Program::packing)
      .def_prop_ro("explanation", &Program::explanation)
      .def(
          "pack",
          [](const Program& program, const std::vector<Address>& inputs, Address packed, Address stream) {
            program.pack_into(pointers(inputs), pointer(packed), pointer(stream));
          },
          WithoutGil())
      .def("unpack", unpack);

  nb::class_<KernelSet>(module, "KernelSet")
      .def(nb::init<>())
      .def("add", &KernelSet::add, WithoutGil())
      .def("compile", &KernelSet::compile);

  module.def("explain", explain, WithoutGil());
  module.def("packing_of", packing_of, WithoutGil());
  module.def("compile", compile_beside_captures, WithoutGil());
  module.def("compilation_count", cuda::compilation_count);
}

}  // namespace fusemm::python
