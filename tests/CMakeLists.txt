# Each folder of *_test.cpp files is one executable, build/tests/<folder>_test. support/ is shared by all.
file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support INTERFACE)
target_include_directories(test_support INTERFACE ${PROJECT_SOURCE_DIR})
target_link_libraries(test_support INTERFACE fusemm GTest::gmock GTest::gtest_main)
if(support_sources)
  add_library(test_support_code STATIC ${support_sources})
  target_include_directories(test_support_code PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(test_support_code PUBLIC fusemm GTest::gmock)
  target_link_libraries(test_support INTERFACE test_support_code)
  file(GLOB nvdisasm CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/.venv/lib/*/site-packages/nvidia/*/bin/nvdisasm)
  set_source_files_properties(support/disassembly.cpp PROPERTIES COMPILE_DEFINITIONS FUSEMM_NVDISASM="${nvdisasm}")
endif()

# What builds the programs of several folders is compiled once.
set(shared_sources attention/graphs.cpp attention/problems.cpp experts/matmuls.cpp experts/routed_layers.cpp
                   gemm/layers.cpp gemm/targets.cpp layer/parts.cpp)
add_library(test_programs STATIC ${shared_sources})
target_link_libraries(test_programs PRIVATE test_support)
target_compile_options(test_programs PUBLIC -O0)  # Tests compile three times as fast; the library does the work.
# It precompiles the headers for all tests, and so needs an executable's flags.
set_target_properties(test_programs PROPERTIES POSITION_INDEPENDENT_CODE OFF)
target_compile_options(test_programs PRIVATE -fPIE)
target_precompile_headers(test_programs PRIVATE ${common_headers} <gmock/gmock.h>)

set(report --gtest_output=xml:${PROJECT_BINARY_DIR}/reports/gtest)  # For scripts/count_tests.py.
file(GLOB test_sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*_test.cpp)
list(TRANSFORM test_sources REPLACE "/.*" "" OUTPUT_VARIABLE folders)
list(REMOVE_DUPLICATES folders)
foreach(folder IN LISTS folders)
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${folder}/*.cpp)
  list(REMOVE_ITEM sources ${shared_sources})
  add_executable(${folder}_test ${sources})
  target_link_libraries(${folder}_test PRIVATE test_programs test_support)
  target_precompile_headers(${folder}_test REUSE_FROM test_programs)
  add_test(NAME ${folder} COMMAND ${folder}_test ${report}/${folder}.xml WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endforeach()

target_link_libraries(bench_test PRIVATE fusemm_bench)
target_link_libraries(nvrtc_test PRIVATE fusemm_bench)
target_sources(tcgen05_test PRIVATE attention/every_loop.cpp)
target_compile_definitions(cli_test PRIVATE FUSEMM_COMMAND="$<TARGET_FILE:fusemm_cli>")
add_dependencies(cli_test fusemm_cli)

# scripts/setup.sh installs the oldest and the newest NVRTC that fusemm accepts.
file(GLOB other_nvrtcs CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/.venv/nvrtc/*/nvidia/*/lib)
foreach(folder IN LISTS other_nvrtcs)
  string(REGEX REPLACE ".*/nvrtc/([a-z]+)/nvidia/.*" "nvrtc_\\1" name ${folder})
  add_test(NAME ${name} COMMAND nvrtc_test ${report}/${name}.xml)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "FUSEMM_LIBRARY_PATH=${folder};FUSEMM_TEST_NVRTC=${folder}")
endforeach()

add_library(old_driver MODULE old_driver/driver.cpp)
set_target_properties(old_driver PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY old_driver)
if(with_cuda AND other_nvrtcs)
  list(JOIN other_nvrtcs : newest_first)
  add_test(NAME old_driver
           COMMAND ${CMAKE_COMMAND} -DFUSEMM=$<TARGET_FILE:fusemm_cli> -DPROGRAM=${PROJECT_SOURCE_DIR}/examples/fp8_relu_amax.hlo
                   -DLIBRARIES=$<TARGET_FILE_DIR:old_driver>:${newest_first} -P ${CMAKE_CURRENT_SOURCE_DIR}/old_driver/check.cmake)
endif()

foreach(example IN ITEMS fp8_mlp expert_layer int4_linear paged_attention)
  add_executable(${example} ${PROJECT_SOURCE_DIR}/examples/${example}.cpp)
  target_link_libraries(${example} PRIVATE fusemm)
  add_test(NAME ${example} COMMAND ${example})
endforeach()

if(TARGET calibrate)
  add_test(NAME calibrate COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR} -DCALIBRATE=$<TARGET_FILE:calibrate>
                                  -P ${CMAKE_CURRENT_SOURCE_DIR}/calibrate.cmake)
endif()

add_test(NAME package
         COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR} -DBUILD=${PROJECT_BINARY_DIR}
                 -DGENERATOR=${CMAKE_GENERATOR} -DCOMPILER=${CMAKE_CXX_COMPILER} -P ${CMAKE_CURRENT_SOURCE_DIR}/package.cmake)
