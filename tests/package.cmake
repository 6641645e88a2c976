# Installs BUILD, then builds and runs the example against the installed package, as an outside project would.
set(scratch ${BUILD}/package_test)
file(REMOVE_RECURSE ${scratch})

function(step)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

step(${CMAKE_COMMAND} --install ${BUILD} --prefix ${scratch}/installed)
file(RENAME ${scratch}/installed ${scratch}/moved)
step(${scratch}/moved/bin/fusemm --version)
step(${CMAKE_COMMAND} -S ${SOURCE}/examples/linear -B ${scratch}/build -G ${GENERATOR}
     -DCMAKE_CXX_COMPILER=${COMPILER} -DCMAKE_PREFIX_PATH=${scratch}/moved)
step(${CMAKE_COMMAND} --build ${scratch}/build)
step(${scratch}/build/linear)
