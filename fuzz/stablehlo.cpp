#include "harness.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace fusemm;
  fuzz::read_program(readers::parse_stablehlo, fuzz::text_of(data, size));
  return 0;
}
