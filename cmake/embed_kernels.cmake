# Writes OUTPUT, a C++ file that holds every device header under SOURCE_DIR/kernels as a string.
file(GLOB_RECURSE headers RELATIVE "${SOURCE_DIR}" "${SOURCE_DIR}/kernels/*.cuh")
set(entries "")
foreach(header IN LISTS headers)
  file(READ "${SOURCE_DIR}/${header}" text)
  string(APPEND entries "      {\"${header}\", R\"fusemm_header(${text})fusemm_header\"},\n")
endforeach()
file(WRITE "${OUTPUT}" "#include \"kernels/embedded.h\"

#include <vector>

std::span<const fusemm::kernels::Header> fusemm::kernels::embedded_headers() {
  static const std::vector<Header> headers{
${entries}  };
  return headers;
}
")
