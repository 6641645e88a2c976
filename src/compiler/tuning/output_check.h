#pragma once

#include <string>

#include "compiler/memory.h"
#include "compiler/task.h"
#include "fusemm/program.h"

namespace fusemm::compiler {

struct Verdict {
  double relative_error = 0;
  std::string failure;    ///< Empty if the result is right.
  bool is_blank = false;  ///< Nothing was finite and other than zero, so nothing was learned.
};

/// Two stand-ins for a buffer that a task writes, and the means to compare them. They are compared on the device, by a
/// program of our own, since downloading every candidate's result would take longer than timing it.
class OutputCheck {
 public:
  OutputCheck(const Task& task, plan::BufferId buffer, Device device);

  plan::BufferId buffer() const { return buffer_; }
  /// Both are padded, so that a write past the end shows.
  const Memory& actual() const { return actual_; }
  const Memory& expected() const { return expected_; }
  std::byte poison() const;

  /// Every run of 1,024 elements must be as close as two right results are, so that one wrong tile is enough.
  Verdict compare() const;

 private:
  plan::BufferId buffer_;
  DType dtype_;
  double tolerance_;
  int64_t chunks_;
  Program comparison_;
  Workspace workspace_;
  Memory actual_;
  Memory expected_;
  Memory sums_;
};

}  // namespace fusemm::compiler
