cmake_minimum_required(VERSION 3.25)
project(fusemm VERSION 0.1.0 LANGUAGES CXX)

option(FUSEMM_CLI "Build the fusemm command" ${PROJECT_IS_TOP_LEVEL})
option(FUSEMM_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(FUSEMM_FUZZ "Offer the target `fuzzers`, which needs Clang" OFF)
option(FUSEMM_PYTHON "Build the Python package if the interpreter has nanobind" ${PROJECT_IS_TOP_LEVEL})
option(FUSEMM_CUDA "Build the GPU back ends if CUDA's headers are found" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2")

# A compiler cache saves more than precompiled headers do, and they would defeat it.
if(CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_DISABLE_PRECOMPILE_HEADERS ON)
endif()
set(common_headers <algorithm> <array> <cmath> <functional> <map> <memory> <optional> <set> <span> <string> <variant> <vector>)

include(cmake/dependencies.cmake)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-sign-compare)

file(GLOB_RECURSE kernel_headers CONFIGURE_DEPENDS src/kernels/*.cuh)
add_custom_command(
  OUTPUT embedded_kernels.cpp
  COMMAND ${CMAKE_COMMAND} -DSOURCE_DIR=${PROJECT_SOURCE_DIR}/src -DOUTPUT=embedded_kernels.cpp
          -P ${PROJECT_SOURCE_DIR}/cmake/embed_kernels.cmake
  DEPENDS ${kernel_headers} cmake/embed_kernels.cmake)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} src/*.cpp)
if(NOT with_cuda)
  list(FILTER sources EXCLUDE REGEX "^src/(cuda|backends/cublaslt|backends/cudnn)/")
  list(APPEND sources src/cuda/absent.cpp)
  add_compile_definitions(FUSEMM_CPU_ONLY)
elseif(NOT FUSEMM_CUDNN_INCLUDE)
  list(FILTER sources EXCLUDE REGEX "^src/backends/cudnn/")
  add_compile_definitions(FUSEMM_NO_CUDNN)
endif()
add_library(fusemm STATIC ${sources} embedded_kernels.cpp)
add_library(fusemm::fusemm ALIAS fusemm)
target_compile_features(fusemm INTERFACE cxx_std_20)
target_precompile_headers(fusemm PRIVATE ${common_headers})
target_link_libraries(fusemm PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
# The targets of this tree also see src/ and the dependencies. The installed package shows include/ alone.
target_include_directories(fusemm PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include;${PROJECT_SOURCE_DIR}/src>")
target_include_directories(fusemm SYSTEM PUBLIC "$<BUILD_INTERFACE:${dependency_includes}>")

include(cmake/install.cmake)

if(FUSEMM_CLI OR FUSEMM_TESTS)
  add_subdirectory(bench)
  add_subdirectory(cli)
endif()
if(FUSEMM_PYTHON)
  add_subdirectory(python)
endif()
if(FUSEMM_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
add_subdirectory(fuzz EXCLUDE_FROM_ALL)
