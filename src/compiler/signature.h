#pragma once

#include <string>

#include "compiler/task.h"

namespace fusemm::compiler {

/// A task's key in the tuning file: what its speed depends on, but for M and all that follows from M.
/// This is a stored format, described in docs/reference/tuning.md. The text for a given task must never change.
std::string signature_of(const Task& task);

}  // namespace fusemm::compiler
