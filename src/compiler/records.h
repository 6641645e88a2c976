#pragma once

#include <compare>
#include <map>
#include <memory>
#include <string>

#include "compiler/task.h"
#include "plan/target.h"

namespace fusemm::compiler {

struct RecordKey {
  std::string gpu;
  std::string signature;
  int64_t bucket = 0;

  auto operator<=>(const RecordKey&) const = default;
};

/// A task's key in the tuning file: what its speed depends on, but for M and all that follows from M.
/// This is a stored format, described in docs/reference/tuning.md. The text for a given task must never change.
std::string signature_of(const Task& task);
RecordKey record_key(const Task& task, const plan::Target& target);

/// The winner of a tuning run.
struct Record {
  std::string backend;
  std::string kernel;
  double us = 0;
};

using Records = std::map<RecordKey, Record>;

/// A missing or empty file has no records. Throws an Error for one that is damaged or of another version.
std::shared_ptr<const Records> read_records(const std::string& path);

/// Merges records into a file that other threads and processes may be reading and writing. Throws an Error, and leaves
/// the file as it is, if it cannot be read or replaced.
void add_records(const std::string& path, const Records& records);

}  // namespace fusemm::compiler
