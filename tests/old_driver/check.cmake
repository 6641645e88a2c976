# With NVRTC 13 ahead of 12 in the search, a CUDA 12 driver must get the older one, and a program must launch on it.
set(ENV{FUSEMM_LIBRARY_PATH} ${LIBRARIES})
execute_process(COMMAND ${FUSEMM} info OUTPUT_VARIABLE info COMMAND_ERROR_IS_FATAL ANY)
if(NOT info MATCHES "driver +12\\.2 at .*NVRTC +12\\.4 at ")
  message(FATAL_ERROR "the wrong libraries were opened:\n${info}")
endif()
execute_process(COMMAND ${FUSEMM} run ${PROGRAM} --constant 1 --device cuda --backend native COMMAND_ERROR_IS_FATAL ANY)
