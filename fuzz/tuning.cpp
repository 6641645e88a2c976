#include "compiler/records.h"
#include "harness.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace fusemm;
  fuzz::unless_refused([&] { return compiler::read_records(fuzz::file_with(fuzz::text_of(data, size))); });
  return 0;
}
