file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(fusemm_cli ${sources})
target_link_libraries(fusemm_cli PRIVATE fusemm_bench)
set_target_properties(fusemm_cli PROPERTIES OUTPUT_NAME fusemm RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set_source_files_properties(info.cpp PROPERTIES COMPILE_DEFINITIONS FUSEMM_VERSION="${PROJECT_VERSION}")
set_source_files_properties(arguments.cpp PROPERTIES COMPILE_OPTIONS -O0)  # CLI11 is slow to optimize, and runs once.
install(TARGETS fusemm_cli)
