# The Python package. A wheel installs the component "python"; other builds leave it importable from <build>/python.
if(NOT Python_EXECUTABLE AND EXISTS ${PROJECT_SOURCE_DIR}/.venv/bin/python)
  set(Python_EXECUTABLE ${PROJECT_SOURCE_DIR}/.venv/bin/python)
endif()
find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
if(Python_FOUND)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_package(nanobind CONFIG QUIET)
endif()
if(NOT nanobind_FOUND)
  set(cause "it needs Python 3.10 or later with its headers, and nanobind")
  if(SKBUILD)
    message(FATAL_ERROR "fusemm: the Python package cannot be built: ${cause}")
  endif()
  message(NOTICE "fusemm: the Python package is left out: ${cause}")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS bindings/*.cpp)
nanobind_add_module(fusemm_python STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE ${sources})
target_link_libraries(fusemm_python PRIVATE fusemm)
target_compile_definitions(fusemm_python PRIVATE FUSEMM_VERSION="${PROJECT_VERSION}")
# Frameworks bring their own fmt and JSON, whose symbols must not meet ours.
target_link_options(fusemm_python PRIVATE LINKER:--exclude-libs,ALL)
set(package ${CMAKE_CURRENT_BINARY_DIR}/fusemm)
set_target_properties(fusemm_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package})
# These are slow to optimize, and only run while a program is made.
set_source_files_properties(bindings/graph.cpp bindings/layers.cpp PROPERTIES COMPILE_OPTIONS -O0)

# The handlers for JAX need one C header, from any jaxlib. Nothing is linked, so the wheel also serves without JAX.
execute_process(COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(*u.find_spec('jaxlib').submodule_search_locations)"
                OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(jaxlib AND EXISTS ${jaxlib}/include/xla/ffi/api/c_api.h)
  set_source_files_properties(bindings/xla.cpp PROPERTIES COMPILE_DEFINITIONS FUSEMM_XLA
                                                          COMPILE_OPTIONS -isystem${jaxlib}/include)
else()
  message(NOTICE "fusemm: jaxlib was not found, so fusemm.jax is left out")
endif()

nanobind_add_stub(fusemm_stub MODULE _core OUTPUT ${package}/_core.pyi PYTHON_PATH ${package} DEPENDS fusemm_python)

if(SKBUILD)
  install(FILES ${package}/_core.pyi DESTINATION fusemm COMPONENT python)
  install(TARGETS fusemm_python DESTINATION fusemm COMPONENT python)
  install(TARGETS fusemm_cli DESTINATION fusemm/bin COMPONENT python)
  return()
endif()

file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/fusemm fusemm/*)
list(FILTER modules EXCLUDE REGEX "^__pycache__$|\\.(so|pyi)$")
file(MAKE_DIRECTORY ${package}/bin)
foreach(module IN LISTS modules)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/fusemm/${module} ${package}/${module} SYMBOLIC)
endforeach()
file(CREATE_LINK ${PROJECT_BINARY_DIR}/fusemm ${package}/bin/fusemm SYMBOLIC)

# vLLM finds its plug-ins only through the metadata of a distribution. This stands in for a wheel's.
set(metadata ${CMAKE_CURRENT_BINARY_DIR}/fusemm.dist-info)
file(WRITE ${metadata}/METADATA "Metadata-Version: 2.1\nName: fusemm\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${metadata}/entry_points.txt "[vllm.general_plugins]\nfusemm = fusemm.vllm:register\n")
