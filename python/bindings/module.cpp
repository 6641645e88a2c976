#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "cuda/library.h"
#include "fusemm/error.h"
#include "ir/dtype.h"

namespace fusemm::python {
namespace {

std::vector<std::string> use_nvidia_packages([[maybe_unused]] const std::vector<std::string>& packages) {
  std::vector<std::string> folders;
#ifndef FUSEMM_CPU_ONLY
  for (const std::string& package : packages) {
    for (std::string& folder : cuda::package_folders(package)) folders.push_back(std::move(folder));
  }
  cuda::prefer_library_folders(folders);
#endif
  return folders;
}

}  // namespace

NB_MODULE(_core, module) {
  // Frameworks keep their operators, and so our programs, until the process ends.
  nb::set_leak_warnings(false);
  const nb::exception<Error> error(module, "Error", PyExc_RuntimeError);
  module.doc() =
      "The C++ library. Private: it may change in any release. Element types and other enumerations cross as their "
      "names, and addresses and streams as integers.";
  module.attr("version") = FUSEMM_VERSION;
  nb::dict types;  // For each element type: its name in NumPy, and its least and largest value.
  for (const ir::TypeInfo& type : ir::kTypes) {
    types[type.hlo.data()] = nb::make_tuple(type.numpy.data(), ir::lowest(type.dtype), ir::largest(type.dtype));
  }
  module.attr("TYPES") = types;
  module.def("use_nvidia_packages", use_nvidia_packages);
  bind_graph(module);
  bind_layers(module);
  bind_program(module);
  bind_dispatcher(module);
  bind_xla(module);
}

}  // namespace fusemm::python
