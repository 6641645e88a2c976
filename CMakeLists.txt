cmake_minimum_required(VERSION 3.25)
project(fusemm VERSION 0.1.0 LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-sign-compare)

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(GTest REQUIRED)
find_path(FUSEMM_CUDA_INCLUDE cuda.h PATHS /usr/local/cuda/include)

file(GLOB_RECURSE kernel_headers CONFIGURE_DEPENDS src/kernels/*.cuh)
add_custom_command(
  OUTPUT embedded_kernels.cpp
  COMMAND ${CMAKE_COMMAND} -DSOURCE_DIR=${PROJECT_SOURCE_DIR}/src -DOUTPUT=embedded_kernels.cpp
          -P ${PROJECT_SOURCE_DIR}/cmake/embed_kernels.cmake
  DEPENDS ${kernel_headers} cmake/embed_kernels.cmake)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
add_library(fusemm STATIC ${sources} embedded_kernels.cpp)
target_include_directories(fusemm PUBLIC include src)
target_include_directories(fusemm SYSTEM PUBLIC ${FUSEMM_CUDA_INCLUDE})
target_link_libraries(fusemm PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

enable_testing()
add_subdirectory(tests)
