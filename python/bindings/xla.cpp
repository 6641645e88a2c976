// The handlers of XLA's foreign function interface, for fusemm.jax.
//
// They use only the oldest part of its C API, whose layout is the same in every version so far. XLA's C++ wrappers
// would tie the wheel to the jaxlib that built it. So XLA owns all memory, the packed weights too, and a call names its
// program by a number.

#include "bindings.h"

#ifdef FUSEMM_XLA
#include <xla/ffi/api/c_api.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>
#include <vector>

#include "cuda/context.h"
#include "launch.h"
#include "support/text.h"

namespace fusemm::python {
namespace {

constexpr int kHost = -1;  // In the place of a GPU's number.
constexpr std::size_t kWorkspaceAlignment = 256;

/// Programs stay for good, since XLA does not say when the last executable that names one has gone.
class Registry {
 public:
  static Registry& instance() {
    static Registry& registry = *new Registry;
    return registry;
  }

  void add(int64_t key, int device, const Program& program) {
    const std::lock_guard lock(mutex_);
    programs_.try_emplace({key, device}, program);
  }

  const Program& find(int64_t key, int device) {
    const std::lock_guard lock(mutex_);
    if (const auto found = programs_.find({key, device}); found != programs_.end()) return found->second;
    fail("this process has not compiled the function for {}; trace it here, with that device as jax.default_device",
         device == kHost ? "the CPU" : format("GPU {}", device));
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<int64_t, int>, Program> programs_;
};

Program compile_for(int device, const Graph& graph, const Options& options) {
  if (device == kHost) return compile(graph, options);
  const cuda::ContextScope scope(cuda::primary_context(device));  // XLA uses that too.
  return compile_beside_captures(graph, options);
}

/// What XLA hands to a handler.
class Call {
 public:
  Call(const XLA_FFI_CallFrame& frame, Device device) : frame_(frame), device_(device) {}

  const Program& program() const {
    const XLA_FFI_Attrs& attributes = frame_.attrs;
    if (attributes.size != 1 || attributes.types[0] != XLA_FFI_AttrType_SCALAR) fail("the call names no program");
    const auto& key = *static_cast<const XLA_FFI_Scalar*>(attributes.attrs[0]);
    if (key.dtype != XLA_FFI_DataType_S64) fail("the call names no program");
    return Registry::instance().find(*static_cast<const int64_t*>(key.value),
                                     device_ == Device::Cuda ? cuda::current_device() : kHost);
  }

  void* stream() const {
    if (device_ != Device::Cuda) return nullptr;
    XLA_FFI_Stream_Get_Args request{.struct_size = XLA_FFI_Stream_Get_Args_STRUCT_SIZE, .ctx = frame_.ctx};
    if (XLA_FFI_Error* error = frame_.api->XLA_FFI_Stream_Get(&request)) {
      XLA_FFI_Error_Destroy_Args destroy{.struct_size = XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, .error = error};
      frame_.api->XLA_FFI_Error_Destroy(&destroy);
      fail("XLA gave the call no stream");
    }
    return request.stream;
  }

  void* next_operand() { return next(frame_.args.args, frame_.args.size, operands_taken_); }
  void* next_result() { return next(frame_.rets.rets, frame_.rets.size, results_taken_); }

  /// A pointer for each parameter. The operands are the constants, or else all the others.
  std::vector<const void*> inputs(const Program& program, bool constants) {
    std::vector<const void*> inputs;
    inputs.reserve(program.parameters().size());
    for (const BufferSpec& spec : program.parameters()) {
      inputs.push_back(spec.constant == constants ? next_operand() : nullptr);
    }
    return inputs;
  }

 private:
  static void* next(void* const* buffers, int64_t count, int64_t& taken) {
    if (taken == count) fail("the call has fewer buffers than its program");
    return static_cast<const XLA_FFI_Buffer*>(buffers[taken++])->data;
  }

  const XLA_FFI_CallFrame& frame_;
  Device device_;
  int64_t operands_taken_ = 0;
  int64_t results_taken_ = 0;
};

/// From the constants to the packed weights.
void pack(Call call) {
  const Program& program = call.program();
  program.pack_into(call.inputs(program, /*constants=*/true), call.next_result(), call.stream());
}

/// From the other parameters and the packed weights to the results and the workspace. As a result, the workspace takes
/// part in XLA's assignment of buffers, and so costs no allocation.
void run(Call call) {
  const Program& program = call.program();
  const std::vector<const void*> inputs = call.inputs(program, /*constants=*/false);
  std::vector<void*> outputs(program.results().size());
  for (void*& output : outputs) output = call.next_result();
  const void* packed = program.packed_bytes() == 0 ? nullptr : call.next_operand();
  void* workspace = nullptr;
  if (program.device() == Device::Cuda && program.workspace_bytes() != 0) {
    workspace = call.next_result();
    std::size_t room = program.workspace_bytes() + kWorkspaceAlignment;
    std::align(kWorkspaceAlignment, program.workspace_bytes(), workspace, room);
  }
  launch(program, inputs, outputs, program.adopt(packed), workspace, call.stream());
}

/// XLA refuses a handler that is newer than itself, so an older XLA hears its own version. A newer one hears the
/// header's, and judges for itself. Only those of version 0.1 ask without giving their API.
void describe(XLA_FFI_Metadata& metadata, const XLA_FFI_Api* caller, XLA_FFI_Handler_Traits traits) {
  const int minor = caller == nullptr ? 1 : std::min(caller->api_version.minor_version, XLA_FFI_API_MINOR);
  metadata.api_version = {
      .struct_size = XLA_FFI_Api_Version_STRUCT_SIZE, .major_version = XLA_FFI_API_MAJOR, .minor_version = minor};
  metadata.traits = traits;
}

template <void (*kWork)(Call), Device kDevice, XLA_FFI_Handler_Traits kTraits = 0>
XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start != nullptr && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    describe(*reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata, frame->api, kTraits);
    return nullptr;
  }
  try {
    kWork(Call(*frame, kDevice));
    return nullptr;
  } catch (const std::exception& error) {
    const std::string message = format("fusemm: {}", error.what());
    XLA_FFI_Error_Create_Args request{.struct_size = XLA_FFI_Error_Create_Args_STRUCT_SIZE,
                                      .message = message.c_str(),
                                      .errc = XLA_FFI_Error_Code_FAILED_PRECONDITION};
    return frame->api->XLA_FFI_Error_Create(&request);
  }
}

nb::list handlers() {
  constexpr XLA_FFI_Handler_Traits kCapturable = XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE;
  nb::list list;
  const auto add = [&](const char* name, const char* platform, XLA_FFI_Handler* function) {
    list.append(nb::make_tuple(name, platform, nb::capsule(reinterpret_cast<void*>(function))));
  };
  add("fusemm_pack", "cpu", handler<pack, Device::Cpu>);
  add("fusemm_pack", "CUDA", handler<pack, Device::Cuda>);
  add("fusemm_run", "cpu", handler<run, Device::Cpu>);
  add("fusemm_run", "CUDA", handler<run, Device::Cuda>);
  add("fusemm_run_capturable", "CUDA", handler<run, Device::Cuda, kCapturable>);
  return list;
}

Program load(int64_t key, const Graph& graph, const Options& options, int device) {
  Program program = compile_for(device, graph, options);
  Registry::instance().add(key, device, program);
  return Registry::instance().find(key, device);
}

}  // namespace

void bind_xla(nb::module_& module) {
  module.attr("xla_version") = nb::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.def("xla_handlers", handlers);
  module.def("xla_load", load, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace fusemm::python

#else

void fusemm::python::bind_xla(nb::module_& module) { module.attr("xla_version") = nb::none(); }

#endif
