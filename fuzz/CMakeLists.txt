# Without FUSEMM_FUZZ this target is never built. It puts the files in compile_commands.json, for the linter.
if(NOT FUSEMM_FUZZ)
  file(GLOB harnesses CONFIGURE_DEPENDS *.cpp)
  add_library(fuzz_harnesses OBJECT ${harnesses})
  target_link_libraries(fuzz_harnesses PRIVATE fusemm)
  return()
endif()

if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  message(FATAL_ERROR "FUSEMM_FUZZ needs Clang; configure with -DCMAKE_CXX_COMPILER=clang++")
endif()

# The readers again, with sanitizers, and the folders that they may include.
set(source ${PROJECT_SOURCE_DIR}/src)
set(folders support ir host ops readers)
list(TRANSFORM folders REPLACE .+ "${source}/\\0/*.cpp" OUTPUT_VARIABLE patterns)
file(GLOB reader_sources CONFIGURE_DEPENDS ${patterns})
add_library(fuzzed_readers STATIC ${reader_sources} ${source}/compiler/records.cpp)
target_include_directories(fuzzed_readers PUBLIC ${PROJECT_SOURCE_DIR}/include ${source})
target_include_directories(fuzzed_readers SYSTEM PUBLIC ${dependency_includes})
target_compile_definitions(fuzzed_readers PUBLIC _GLIBCXX_ASSERTIONS)
target_compile_options(fuzzed_readers PUBLIC -O1 -gline-tables-only -Wno-deprecated-declarations
                       -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
target_link_options(fuzzed_readers PUBLIC -fsanitize=fuzzer,address,undefined)
set_source_files_properties(mutator.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)  # It is not under test.

add_custom_target(fuzzers)
foreach(format IN ITEMS hlo stablehlo safetensors tuning)
  add_executable(${format}_fuzzer ${format}.cpp mutator.cpp)
  target_link_libraries(${format}_fuzzer PRIVATE fuzzed_readers)
  add_dependencies(fuzzers ${format}_fuzzer)
endforeach()
