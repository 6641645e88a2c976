#include "tests/tcgen05/modelled.h"

#include <filesystem>

#include "cuda/device.h"
#include "kernels/embedded.h"
#include "support/files.h"
#include "support/text.h"
#include "tests/tcgen05/model/state.cuh"

namespace fusemm::tcgen05_test {
namespace {

/// Its address is compiled into the kernels, so they all share one.
std::uintptr_t model_memory() {
  if (cuda::unavailable_reason()) return 1 << 20;
  static const cuda::DeviceBuffer memory = [] {
    cuda::DeviceBuffer made(device::tcgen05::model::kMemoryBytes);
    cuda::fill(made.data(), std::byte{0}, made.size());
    return made;
  }();
  return reinterpret_cast<std::uintptr_t>(memory.data());
}

void apply(const Edit& edit, cuda::Headers& headers) {
  for (const kernels::Header& header : kernels::embedded_headers()) {
    if (header.name == edit.header) headers.emplace(header.name, header.text);
  }
  std::string& text = headers[edit.header];
  const std::size_t at = text.find(edit.from);
  if (at == std::string::npos || at != text.rfind(edit.from)) fail("{} must have '{}' once", edit.header, edit.from);
  text.replace(at, edit.from.size(), edit.to);
}

cuda::Headers headers_with(const std::vector<Edit>& edits) {
  cuda::Headers headers;
  for (const auto& file : std::filesystem::directory_iterator("tests/tcgen05/model"))
    headers[file.path()] = read_file(file.path());
  headers["kernels/common/tcgen05.cuh"] = format(
      "#pragma once\n#define FUSEMM_MODEL_MEMORY {}ULL\n#include \"tests/tcgen05/model/layer.cuh\"\n", model_memory());
  // The model must see a block start and end.
  apply({"kernels/attention/kernel.cuh", "#pragma once", "#pragma once\n#include \"kernels/common/tcgen05.cuh\""},
        headers);
  apply(
      {"kernels/attention/kernel.cuh", "char* const memory", "const tcgen05::model::Scope scope;\nchar* const memory"},
      headers);
  for (const Edit& edit : edits) apply(edit, headers);
  return headers;
}

}  // namespace

Modelled::Modelled(const std::vector<Edit>& edits)
    : stand_in_(plan::target_named("sm_100"), plan::target_named("sm_90"), headers_with(edits)) {}

}  // namespace fusemm::tcgen05_test
