// The warm path of an operator: from its arguments to a launch, without returning to Python.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <list>
#include <optional>
#include <unordered_map>
#include <utility>

#include "bindings.h"
#include "buckets.h"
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
  /// For each result that updates no parameter. For a bucket, each takes the sizes that count the tokens.
  std::vector<nb::object> make_results;
  nb::object make_workspace;  ///< None if the framework need not give one.
  bool serves_bucket = false;
};

/// Keeps the calls that were used last. The GIL guards it.
class Dispatcher {
 public:
  /// `prepare(has_bucket, *arguments)` returns a Call, or else the results. Without a bucket, the Call must be for
  /// these very sizes. `by_token` has the positions of the arguments that may have a row for each token.
  Dispatcher(Framework framework, nb::object prepare, std::size_t capacity, std::vector<std::size_t> by_token)
      : framework_(std::move(framework)),
        prepare_(std::move(prepare)),
        capacity_(capacity),
        by_token_(std::move(by_token)) {}

  nb::object operator()(const nb::args& arguments) {
    Signature signature;
    std::optional<Bucket> bucket = read(arguments, signature);

    // A program is planned for the SMs of the context in which the caller's stream runs.
    void* const stream = signature.cuda_device ? framework_.current_stream(*signature.cuda_device) : nullptr;
    const cuda::Context context = signature.cuda_device ? cuda::context_of(stream, *signature.cuda_device) : nullptr;
    if (context != nullptr) {
      const cuda::ContextId id = cuda::id_of(context);
      signature.key.append(reinterpret_cast<const char*>(&id), sizeof id);
    }
    const cuda::ContextScope scope(context);

    // Each call is copied, since another thread may drop its entry while this one runs.
    if (const Entry* entry = bucket ? find(key_of(signature, bucket)) : nullptr) {
      if (const std::shared_ptr<const Call> call = entry->call) return run(*call, signature, bucket, stream);
      bucket.reset();
    }
    if (const Entry* entry = bucket ? nullptr : find(key_of(signature, bucket))) {
      const std::shared_ptr<const Call> call = entry->call;
      return run(*call, signature, bucket, stream);
    }

    nb::object prepared = prepare_(bucket.has_value(), *arguments);
    if (!nb::isinstance<Call>(prepared)) return prepared;
    if (!signature.is_complete)
      throw nb::type_error("a tensor among the arguments has no memory that DLPack can describe");
    const auto call = std::make_shared<const Call>(nb::cast<const Call&>(prepared));
    if (bucket && !call->serves_bucket) remember(signature, std::exchange(bucket, std::nullopt), nullptr, stream);
    remember(signature, bucket, call, stream);
    return run(*call, signature, bucket, stream);
  }

 private:
  struct Entry {
    std::string key;
    std::vector<nb::object> identities;  // So that no other object takes an address that is part of the key.
    std::shared_ptr<const Call> call;    // Null for a bucket in which each count needs its own.
  };

  std::optional<Bucket> read(const nb::args& arguments, Signature& signature) const {
    signature.key.reserve(1024);
    signature.tensors.reserve(arguments.size());
    signature.sizes.reserve(4 * arguments.size());
    std::vector<int> declared(by_token_.size(), -1);
    for (std::size_t position = 0; const nb::handle argument : arguments) {
      const auto first = static_cast<int>(signature.tensors.size());
      framework_.add(argument, signature);
      const auto found = std::ranges::find(by_token_, position++);
      if (found != by_token_.end() && std::ssize(signature.tensors) > first)
        declared[found - by_token_.begin()] = first;
    }
    return bucket_of(signature, declared);
  }

  const Entry* find(std::string_view key) {
    const auto found = by_key_.find(key);
    if (found == by_key_.end()) return nullptr;
    recent_.splice(recent_.begin(), recent_, found->second);
    return &*found->second;
  }

  void remember(const Signature& signature, const std::optional<Bucket>& bucket,
                const std::shared_ptr<const Call>& call, void* stream) {
    // Dropping a program frees device memory, which is not for the middle of a capture.
    const bool may_drop = recent_.size() >= capacity_ && !(signature.cuda_device && cuda::is_capturing(stream));
    std::string key = key_of(signature, bucket);
    if (by_key_.contains(key)) return;
    Entry& entry = recent_.emplace_front(Entry{.key = std::move(key), .call = call});
    for (const nb::handle object : signature.identities) entry.identities.push_back(nb::borrow(object));
    by_key_.emplace(entry.key, recent_.begin());
    std::list<Entry> dropped;
    while (may_drop && recent_.size() > capacity_) {
      by_key_.erase(recent_.back().key);
      dropped.splice(dropped.end(), recent_, std::prev(recent_.end()));
    }
  }

  nb::object run(const Call& call, const Signature& signature, const std::optional<Bucket>& bucket,
                 void* stream) const {
    const auto address_at = [&](std::optional<int> position) {
      return position ? signature.tensors.at(*position).address : nullptr;
    };
    std::vector<const void*> inputs(call.inputs.size());
    std::ranges::transform(call.inputs, inputs.begin(), address_at);
    nb::list counts;
    if (bucket) {
      for (const std::int64_t size : signature.shape_of(bucket->tensors[0]).first(bucket->rank)) counts.append(size);
    }
    nb::list results;
    std::vector<void*> outputs;
    for (const BufferSpec& spec : call.program.results()) {
      if (spec.updates) {
        outputs.push_back(const_cast<void*>(inputs[*spec.updates]));
        continue;
      }
      const nb::object& make = call.make_results.at(results.size());
      const nb::object result = bucket ? make(*counts) : make();
      outputs.push_back(framework_.address_of(result));
      results.append(result);
    }
    const nb::object workspace = call.make_workspace.is_none() ? nb::object() : call.make_workspace();
    void* const workspace_address = workspace.is_valid() ? framework_.address_of(workspace) : nullptr;
    {
      const nb::gil_scoped_release released;
      const std::size_t parameters = call.program.parameters().size();
      launch(call.program, std::span(inputs).first(parameters), outputs,
             call.program.adopt(std::span(inputs).subspan(parameters)), workspace_address, stream,
             bucket ? std::optional(bucket->tokens) : std::nullopt);
    }
    return results;
  }

  Framework framework_;
  nb::object prepare_;
  std::size_t capacity_;
  std::vector<std::size_t> by_token_;
  std::list<Entry> recent_;  // The latest first.
  std::unordered_map<std::string_view, std::list<Entry>::iterator> by_key_;
};

}  // namespace

void bind_dispatcher(nb::module_& module) {
  nb::class_<Framework>(module, "Framework")
      .def(nb::init<nb::handle, nb::handle, nb::object, nb::object>(), "tensor_type"_a, "exchange_api"_a.none(),
           "describe"_a, "stream_of"_a)
      .def("are_plain", &Framework::are_plain);
  module.def("top_of_bucket", top_of_bucket, "tokens"_a);
  nb::class_<Call>(module, "Call")
      .def(nb::init<Program, std::vector<std::optional<int>>, std::vector<nb::object>, nb::object, bool>(), "program"_a,
           "inputs"_a, "make_results"_a, "make_workspace"_a.none(), "serves_bucket"_a);
  nb::class_<Dispatcher>(module, "Dispatcher")
      .def(nb::init<Framework, nb::object, std::size_t, std::vector<std::size_t>>(), "framework"_a, "prepare"_a,
           "capacity"_a, "by_token"_a)
      .def("__call__", &Dispatcher::operator(), nb::sig("def __call__(self, *arguments: object) -> list"));
  module.def("shielding_captures", [](const nb::callable& work) {
    nb::object result;
    shield_captures([&] { result = work(); });
    return result;
  });
}

}  // namespace fusemm::python
