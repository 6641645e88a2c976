# Each dependency comes from the system if it is there, and is fetched at a pinned version if not.
# Sets `dependency_includes` and `with_cuda`.
include(FetchContent)
find_package(Threads REQUIRED)
set(dependency_includes "")

# Only the include path is taken, so that no dependency reaches the link line or the installed package.
function(use_headers name header repository tag)
  find_path(FUSEMM_${name}_INCLUDE ${header})
  set(folder ${FUSEMM_${name}_INCLUDE})
  if(NOT folder)
    message(STATUS "Fetching ${repository} ${tag}")
    FetchContent_Declare(${name} GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag} GIT_SHALLOW ON
                         SOURCE_SUBDIR include)
    FetchContent_MakeAvailable(${name})
    FetchContent_GetProperties(${name} SOURCE_DIR source)
    set(folder ${source}/include)
  endif()
  set(dependency_includes ${dependency_includes} ${folder} PARENT_SCOPE)
endfunction()

use_headers(FMT fmt/core.h fmtlib/fmt 9.1.0)
use_headers(JSON nlohmann/json.hpp nlohmann/json v3.11.2)
if(FUSEMM_CLI OR FUSEMM_TESTS)
  use_headers(CLI11 CLI/CLI.hpp CLIUtils/CLI11 v2.1.2)
endif()

if(FUSEMM_TESTS)
  find_package(GTest QUIET)
  if(NOT TARGET GTest::gmock)
    set(INSTALL_GTEST OFF)
    FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG release-1.12.1
                         GIT_SHALLOW ON)
    FetchContent_MakeAvailable(googletest)
  endif()
endif()

# NVIDIA's libraries are opened at run time, so only their headers are needed. scripts/setup.sh may have put them in .venv.
set(with_cuda ${FUSEMM_CUDA})
set(cause "FUSEMM_CUDA is off")
file(GLOB wheel_includes ${PROJECT_SOURCE_DIR}/.venv/lib/*/site-packages/nvidia/*/include)
# The headers must be those of CUDA 12.4 or later, which have green contexts.
function(is_recent verdict folder)
  if(EXISTS ${folder}/cuda.h)
    file(STRINGS ${folder}/cuda.h found REGEX cuCtxGetDevResource LIMIT_COUNT 1)
    if(NOT found)
      set(${verdict} FALSE PARENT_SCOPE)
    endif()
  endif()
endfunction()
foreach(header IN ITEMS cuda nvrtc cublasLt cudnn)
  string(TOUPPER FUSEMM_${header}_INCLUDE folder)
  find_path(${folder} ${header}.h HINTS $ENV{CUDA_HOME}/include PATHS /usr/local/cuda/include ${wheel_includes}
            VALIDATOR is_recent)
  if(with_cuda AND ${folder})
    list(APPEND dependency_includes ${${folder}})
  elseif(with_cuda AND NOT header STREQUAL "cudnn")
    set(with_cuda OFF)
    set(cause "no ${header}.h of CUDA 12.4 or later was found; set CUDA_HOME")
  endif()
endforeach()
if(NOT with_cuda)
  message(NOTICE "fusemm: this build is CPU-only (${cause})")
elseif(NOT FUSEMM_CUDNN_INCLUDE)
  message(NOTICE "fusemm: cudnn.h was not found, so the cuDNN back end is left out")
endif()

# Lets the programs of this tree find the libraries that lie beside headers in .venv.
if(FUSEMM_NVRTC_INCLUDE IN_LIST wheel_includes)
  list(TRANSFORM wheel_includes REPLACE "include$" "lib" OUTPUT_VARIABLE CMAKE_BUILD_RPATH)
endif()
