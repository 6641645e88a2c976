// A safetensors file is the length of its header in 8 little-endian bytes, that header in JSON, and then the data.

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "fusemm/files.h"
#include "ir/dtype.h"
#include "ir/layout.h"
#include "readers/scanner.h"
#include "support/files.h"
#include "support/json.h"

namespace fusemm {
namespace {

using nlohmann::json;
using readers::quote;

constexpr std::size_t kLengthBytes = sizeof(std::uint64_t);
constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;
constexpr int64_t kMaxHeaderValues = 4'000'000;  // About 500,000 tensors.
constexpr const char* kMetadata = "__metadata__";

std::string_view stored_name(DType dtype) { return ir::info(dtype).safetensors; }

struct Entry {
  std::string name;
  TensorType type;
  int64_t begin = 0;
  int64_t end = 0;
};

ir::Dims sizes_in(const json& description, const char* key) {
  const auto is_size = [](const json& item) { return item.is_number_unsigned() && item.get<int64_t>() >= 0; };
  const auto found = description.find(key);
  if (found == description.end() || !found->is_array() || !std::all_of(found->begin(), found->end(), is_size)) {
    fail("its \"{}\" must be a list of integers, none negative", key);
  }
  return found->get<ir::Dims>();
}

DType dtype_in(const json& description) {
  const auto found = description.find("dtype");
  if (found == description.end() || !found->is_string()) fail("it has no \"dtype\"");
  const auto& name = found->get_ref<const std::string&>();
  const std::optional<DType> known = ir::dtype_named(name, &ir::TypeInfo::safetensors);
  if (!known) fail("its element type {} is not supported", quote(name));
  return *known;
}

Entry read_entry(const std::string& name, const json& description) try {
  const TensorType type{dtype_in(description), sizes_in(description, "shape")};
  ir::verify_type(type);
  const ir::Dims offsets = sizes_in(description, "data_offsets");
  const int64_t bytes = ir::bytes_of(type.dtype, type.elements());
  if (offsets.size() != 2) fail("its \"data_offsets\" must be a start and an end");
  if (offsets[1] - offsets[0] != bytes) {
    fail("{} takes {} bytes, but its data runs from {} to {}", to_string(type), bytes, offsets[0], offsets[1]);
  }
  return {name, type, offsets[0], offsets[1]};
} catch (const Error& error) {
  fail("tensor {}: {}", quote(name), error.what());
}

std::string read_header_text(FileReader& file, std::string_view start) {
  if (start.size() < kLengthBytes) fail("the file is truncated: {} bytes are too few for safetensors", start.size());
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  if (length > kMaxHeaderBytes) fail("this is not a safetensors file: it does not start with the length of a header");
  std::string text = file.read(length);
  if (text.size() < length) {
    fail("the file is truncated: its header takes {} bytes, but {} are there", length, text.size());
  }
  return text;
}

std::vector<Entry> parse_header(std::string_view text) {
  const JsonLimit limit = exceeded_json_limit(text, kMaxHeaderValues);
  if (limit == JsonLimit::Nesting) fail("the safetensors header is nested more than {} deep", kMaxJsonNesting);
  if (limit == JsonLimit::Values) fail("the safetensors header has more than {} values", kMaxHeaderValues);
  const json header = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) fail("the safetensors header is not a JSON object");
  std::vector<Entry> entries;
  for (const auto& item : header.items()) {
    if (item.key() != kMetadata) entries.push_back(read_entry(item.key(), item.value()));
  }
  std::ranges::sort(entries, {}, [](const Entry& entry) { return std::pair(entry.begin, entry.end); });
  return entries;
}

void check_end(const Entry& entry, int64_t size) {
  if (entry.end <= size) return;
  fail("the file is truncated: tensor {} ends at byte {} of the data, but there are {}", quote(entry.name), entry.end,
       size);
}

// The tensors must cover the data exactly. Where its size is known, a bad file is refused before any data is read.
void check_coverage(const std::vector<Entry>& entries, std::optional<int64_t> size) {
  int64_t covered = 0;
  for (const Entry& entry : entries) {
    if (size) check_end(entry, *size);
    if (entry.begin != covered) {
      fail("tensor {} starts at byte {} of the data, but those before it end at {}", quote(entry.name), entry.begin,
           covered);
    }
    covered = entry.end;
  }
  if (size && covered != *size) fail("the last {} bytes belong to no tensor", *size - covered);
}

// The data comes first, so that a header alone cannot make us allocate.
Tensor read_tensor(FileReader& file, const Entry& entry) {
  const std::string data = file.read(entry.end - entry.begin);
  check_end(entry, entry.begin + std::ssize(data));
  Tensor tensor(entry.type);
  std::ranges::copy(std::as_bytes(std::span(data)), tensor.bytes().begin());
  if (entry.type.dtype == DType::Pred)
    std::ranges::replace_if(tensor.bytes(), [](std::byte b) { return b != std::byte{0}; }, std::byte{1});
  return tensor;
}

}  // namespace

std::map<std::string, Tensor> load_tensors(const std::string& path) {
  FileReader file(path);
  const std::string start = file.read(kLengthBytes);
  try {
    const std::vector<Entry> entries = parse_header(read_header_text(file, start));
    check_coverage(entries, file.remaining());
    std::map<std::string, Tensor> tensors;
    for (const Entry& entry : entries) tensors.emplace(entry.name, read_tensor(file, entry));
    if (!file.read(1).empty()) fail("the last bytes belong to no tensor");
    return tensors;
  } catch (const Error& error) {
    fail("{}: {}", path, error.what());
  }
}

void save_tensors(const std::string& path, const std::map<std::string, Tensor>& tensors) {
  if (tensors.contains(kMetadata)) fail("cannot write {}: no tensor may be named {}", path, kMetadata);
  // Widest first, so that every tensor is aligned for readers that map the file.
  std::vector<const std::pair<const std::string, Tensor>*> order;
  order.reserve(tensors.size());
  for (const auto& named : tensors) order.push_back(&named);
  std::ranges::stable_sort(order, std::greater<>(),
                           [](const auto* named) { return bits_of(named->second.type().dtype); });

  json header = json::object();
  std::vector<std::string_view> pieces(2);
  std::size_t offset = 0;
  for (const auto* named : order) {
    const auto& [name, tensor] = *named;
    const std::size_t size = tensor.bytes().size();
    header[name] = {{"dtype", stored_name(tensor.type().dtype)},
                    {"shape", tensor.type().shape},
                    {"data_offsets", {offset, offset + size}}};
    pieces.emplace_back(reinterpret_cast<const char*>(tensor.bytes().data()), size);
    offset += size;
  }
  std::string text;
  try {
    text = header.dump();
  } catch (const json::type_error&) {
    fail("cannot write {}: the names of tensors must be UTF-8", path);
  }
  text.resize(round_up(std::ssize(text), kLengthBytes), ' ');
  const std::uint64_t length = text.size();
  pieces[0] = {reinterpret_cast<const char*>(&length), kLengthBytes};
  pieces[1] = text;
  write_file_atomically(path, pieces);
}

Tensor fit_tensor(Tensor tensor, const TensorType& expected, std::string_view name) {
  if (tensor.type() == expected) {
    ir::check_codes(tensor, name);
    return tensor;
  }
  const DType given = tensor.type().dtype;
  const bool right_element =
      given == expected.dtype || given == ir::dtype_named(stored_name(expected.dtype), &ir::TypeInfo::safetensors);
  if (!right_element || tensor.type().shape != expected.shape) {
    fail("{} has the wrong {}: it is {}, but the program expects {}{}", name, right_element ? "shape" : "element type",
         to_string(tensor.type()), to_string(expected),
         ir::is_sub_byte(expected.dtype) ? format(", stored one to a byte as {}", stored_name(expected.dtype)) : "");
  }
  Tensor narrowed(expected);
  std::ranges::copy(tensor.bytes(), narrowed.bytes().begin());
  ir::check_codes(narrowed, name);
  return narrowed;
}

}  // namespace fusemm
