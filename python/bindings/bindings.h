#pragma once

#include <nanobind/nanobind.h>

// The parts of fusemm._core. python/fusemm/_core.pyi declares what they define.

namespace fusemm::python {

namespace nb = nanobind;

void bind_graph(nb::module_& module);
void bind_layers(nb::module_& module);
void bind_program(nb::module_& module);
void bind_dispatcher(nb::module_& module);
void bind_xla(nb::module_& module);

}  // namespace fusemm::python
