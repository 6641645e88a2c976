#pragma once

#include <set>
#include <string>

#include "compiler/lowering.h"

// Which kernels, and which of their parts, a program uses. A part has the name of its kernel in front, as in
// "tiled+nvfp4", and a library's steps have the library's name.
namespace fusemm::test {

/// Those of the best candidate of each step.
std::set<std::string> parts_of(const compiler::Lowering& lowering);

/// All that an H100 can run of the native back end, but for those in `covered`.
std::set<std::string> parts_missing_from(const std::set<std::string>& covered);

}  // namespace fusemm::test
