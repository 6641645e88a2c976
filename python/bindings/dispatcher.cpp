// The warm path of an operator: from its arguments to a launch, without returning to Python.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <list>
#include <optional>
#include <unordered_map>

#include "bindings.h"
#include "cuda/context.h"
#include "cuda/device.h"
#include "launch.h"
#include "tensors.h"

namespace fusemm::python {
namespace {

using namespace nb::literals;

/// How to run one program on the arguments of a call. Tensors go by their position among the call's tensors.
struct Call {
  Program program;
  /// For each parameter, and then for each packed weight. Constants have none.
  std::vector<std::optional<int>> inputs;
  std::vector<nb::object> make_results;
  nb::object make_workspace;  ///< None if the framework need not give one.
};

/// Keeps the calls that were used last. The GIL guards it.
class Dispatcher {
 public:
  Dispatcher(Framework framework, nb::object prepare, std::size_t capacity)
      : framework_(std::move(framework)), prepare_(std::move(prepare)), capacity_(capacity) {}

  nb::object operator()(const nb::args& arguments) {
    Signature signature;
    signature.key.reserve(1024);
    signature.addresses.reserve(arguments.size());
    for (const nb::handle argument : arguments) framework_.add(argument, signature);

    // A program is planned for the SMs of the context in which the caller's stream runs.
    void* const stream = signature.cuda_device ? framework_.current_stream(*signature.cuda_device) : nullptr;
    const cuda::Context context = signature.cuda_device ? cuda::context_of(stream, *signature.cuda_device) : nullptr;
    if (context != nullptr) {
      const cuda::ContextId id = cuda::id_of(context);
      signature.key.append(reinterpret_cast<const char*>(&id), sizeof id);
    }
    const cuda::ContextScope scope(context);

    if (const auto found = by_key_.find(signature.key); found != by_key_.end()) {
      recent_.splice(recent_.begin(), recent_, found->second);
      // Another thread may drop the entry while this one runs.
      const std::shared_ptr<const Call> call = found->second->call;
      return run(*call, signature.addresses, stream);
    }
    nb::object prepared = prepare_(*arguments);
    if (!nb::isinstance<Call>(prepared)) return prepared;
    if (!signature.is_complete)
      throw nb::type_error("a tensor among the arguments has no memory that DLPack can describe");
    const auto call = std::make_shared<const Call>(nb::cast<const Call&>(prepared));
    remember(signature, call, stream);
    return run(*call, signature.addresses, stream);
  }

 private:
  struct Entry {
    std::string key;
    std::vector<nb::object> identities;  // So that no other object takes an address that is part of the key.
    std::shared_ptr<const Call> call;
  };

  void remember(const Signature& signature, const std::shared_ptr<const Call>& call, void* stream) {
    // Dropping a program frees device memory, which is not for the middle of a capture.
    const bool may_drop = recent_.size() >= capacity_ && !(signature.cuda_device && cuda::is_capturing(stream));
    if (by_key_.contains(signature.key)) return;
    Entry& entry = recent_.emplace_front(Entry{.key = signature.key, .call = call});
    for (const nb::handle object : signature.identities) entry.identities.push_back(nb::borrow(object));
    by_key_.emplace(entry.key, recent_.begin());
    std::list<Entry> dropped;
    while (may_drop && recent_.size() > capacity_) {
      by_key_.erase(recent_.back().key);
      dropped.splice(dropped.end(), recent_, std::prev(recent_.end()));
    }
  }

  nb::object run(const Call& call, const std::vector<void*>& addresses, void* stream) const {
    const auto address_at = [&](std::optional<int> position) { return position ? addresses.at(*position) : nullptr; };
    std::vector<const void*> inputs(call.inputs.size());
    std::ranges::transform(call.inputs, inputs.begin(), address_at);
    nb::list results;
    std::vector<void*> outputs;
    for (const nb::object& make : call.make_results) {
      const nb::object result = make();
      outputs.push_back(framework_.address_of(result));
      results.append(result);
    }
    const nb::object workspace = call.make_workspace.is_none() ? nb::object() : call.make_workspace();
    void* const workspace_address = workspace.is_valid() ? framework_.address_of(workspace) : nullptr;
    {
      const nb::gil_scoped_release released;
      const std::size_t parameters = call.program.parameters().size();
      launch(call.program, std::span(inputs).first(parameters), outputs,
             call.program.adopt(std::span(inputs).subspan(parameters)), workspace_address, stream);
    }
    return results;
  }

  Framework framework_;
  nb::object prepare_;
  std::size_t capacity_;
  std::list<Entry> recent_;  // The latest first.
  std::unordered_map<std::string_view, std::list<Entry>::iterator> by_key_;
};

}  // namespace

void bind_dispatcher(nb::module_& module) {
  nb::class_<Framework>(module, "Framework")
      .def(nb::init<nb::handle, nb::handle, nb::object, nb::object>(), "tensor_type"_a, "exchange_api"_a.none(),
           "describe"_a, "stream_of"_a)
      .def("are_plain", &Framework::are_plain);
  nb::class_<Call>(module, "Call")
      .def(nb::init<Program, std::vector<std::optional<int>>, std::vector<nb::object>, nb::object>(), "program"_a,
           "inputs"_a, "make_results"_a, "make_workspace"_a.none());
  nb::class_<Dispatcher>(module, "Dispatcher")
      .def(nb::init<Framework, nb::object, std::size_t>(), "framework"_a, "prepare"_a, "capacity"_a)
      .def("__call__", &Dispatcher::operator(), nb::sig("def __call__(self, *arguments: object) -> list"));
  module.def("shielding_captures", [](const nb::callable& work) {
    nb::object result;
    shield_captures([&] { result = work(); });
    return result;
  });
}

}  // namespace fusemm::python
