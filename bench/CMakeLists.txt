file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(fusemm_bench STATIC ${sources})
target_include_directories(fusemm_bench PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(fusemm_bench PUBLIC fusemm)
