#include "fusemm/files.h"
#include "harness.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace fusemm;
  const auto tensors = fuzz::unless_refused([&] { return load_tensors(fuzz::file_with(fuzz::text_of(data, size))); });
  if (!tensors) return 0;
  const std::string copy = fuzz::file_with("");
  save_tensors(copy, *tensors);
  fuzz::require(load_tensors(copy) == *tensors, "saved tensors load as they were");
  for (const auto& named : *tensors) {
    for (const DType narrow : {DType::S4, DType::U4}) {
      fuzz::unless_refused([&] { return fit_tensor(named.second, {narrow, named.second.type().shape}, "arg0"); });
    }
  }
  return 0;
}
