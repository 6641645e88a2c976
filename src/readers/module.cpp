#include "readers/module.h"

#include <algorithm>

#include "ir/layout.h"

namespace fusemm::readers {
namespace {

template <class Map>
const auto& required(const Instruction& instruction, const Map& attributes, std::string_view key) {
  const auto found = attributes.find(key);
  if (found == attributes.end()) {
    fail("{} needs {}", instruction.opcode, key == "callee" ? "a computation to apply" : "the attribute " + quote(key));
  }
  return found->second;
}

}  // namespace

const ir::Dims& Instruction::list(std::string_view key) const { return required(*this, lists, key); }

int64_t Instruction::integer(std::string_view key) const {
  if (list(key).size() != 1) fail("the attribute '{}' must be one integer", key);
  return list(key)[0];
}

const std::string& Instruction::word(std::string_view key) const { return required(*this, words, key); }

ir::Dims Instruction::list_or(std::string_view key, ir::Dims otherwise) const {
  if (lists.contains(key)) return list(key);
  return otherwise;
}

std::string Instruction::word_or_empty(std::string_view key) const { return words.contains(key) ? word(key) : ""; }

int Module::append(Computation& computation, Instruction instruction) {
  if (++instruction_count > kMaxInstructions) {
    source.fail_at(instruction.position, format("the program has more than {} instructions", kMaxInstructions));
  }
  computation.instructions.push_back(std::move(instruction));
  return static_cast<int>(computation.instructions.size()) - 1;
}

void Module::add(const std::string& computation_name, Computation computation) {
  if (computations.contains(computation_name)) {
    source.fail_at(computation.position, format("{} is defined twice", quote(computation_name)));
  }
  computations.emplace(computation_name, std::move(computation));
}

std::string Module::add_region(Computation region) {
  std::string region_name = format("\"region {}\"", computations.size());
  add(region_name, std::move(region));
  return region_name;
}

std::string describe(const Type& type) {
  if (type.tensor) return to_string(*type.tensor);
  std::vector<std::string> elements;
  for (const Type& element : type.elements) elements.push_back(describe(element));
  return format("({})", join(elements));
}

Type tensor_type(const Source& source, Position position, TensorType tensor, ir::Dims minor_to_major) {
  try {
    ir::verify_type(tensor);
  } catch (const Error& error) {
    source.fail_at(position, error.what());
  }
  const ir::Dims all = ir::all_dimensions(std::ssize(tensor.shape));
  if (!minor_to_major.empty() && !std::ranges::is_permutation(minor_to_major, all)) {
    source.fail_at(position, format("the layout of {} must name each of its dimensions once", to_string(tensor)));
  }
  return {std::move(tensor), ir::Dims(minor_to_major.rbegin(), minor_to_major.rend())};
}

void fail_unknown_type(const Source& source, Position position, std::string_view name) {
  std::vector<std::string_view> known;
  for (const ir::TypeInfo& type : ir::kTypes) known.push_back(type.hlo);
  source.fail_at(position,
                 format("unknown or unsupported element type {}; the types are {}", quote(name), join(known)));
}

void fail_dynamic_size(const Source& source, Position position) {
  source.fail_at(position, "dynamic sizes are not supported; give every dimension a fixed size");
}

void read_slice_range(Scanner& scanner, Instruction& slice) {
  slice.lists["start"].push_back(scanner.integer());
  scanner.expect(":");
  slice.lists["limit"].push_back(scanner.integer());
  slice.lists["step"].push_back(scanner.accept(":") ? scanner.integer() : 1);
}

}  // namespace fusemm::readers
