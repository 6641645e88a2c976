// A safetensors file is the length of its header in 8 little-endian bytes, that header in JSON, and then the data.

#include <algorithm>
#include <array>
#include <cstring>
#include <nlohmann/json.hpp>

#include "fusemm/files.h"
#include "ir/dtype.h"
#include "ir/layout.h"
#include "ir/memory.h"
#include "readers/scanner.h"
#include "support/files.h"

namespace fusemm {
namespace {

using nlohmann::json;
using readers::quote;

constexpr std::size_t kLengthBytes = sizeof(std::uint64_t);
constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;
constexpr const char* kMetadata = "__metadata__";

using TypeName = std::pair<DType, std::string_view>;
constexpr auto kTypeNames = std::to_array<TypeName>({
    {DType::Pred, "BOOL"},
    {DType::S8, "I8"},
    {DType::U8, "U8"},
    {DType::S32, "I32"},
    {DType::S64, "I64"},
    {DType::E4M3, "F8_E4M3"},
    {DType::E5M2, "F8_E5M2"},
    {DType::F16, "F16"},
    {DType::BF16, "BF16"},
    {DType::F32, "F32"},
    {DType::F64, "F64"},
});

std::string_view stored_name(DType dtype) {
  return std::ranges::find(kTypeNames, ir::host_type(dtype), &TypeName::first)->second;
}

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
  const auto* known = std::ranges::find(kTypeNames, name, &TypeName::second);
  if (known == kTypeNames.end()) fail("its element type {} is not supported", quote(name));
  return known->first;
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

std::string_view header_of(std::string_view file) {
  if (file.size() < kLengthBytes) fail("the file is truncated: {} bytes are too few for safetensors", file.size());
  std::uint64_t length = 0;
  std::memcpy(&length, file.data(), kLengthBytes);
  if (length > kMaxHeaderBytes) fail("this is not a safetensors file: it does not start with the length of a header");
  if (length > file.size() - kLengthBytes) {
    fail("the file is truncated: its header takes {} bytes, but {} are there", length, file.size() - kLengthBytes);
  }
  return file.substr(kLengthBytes, length);
}

std::vector<Entry> read_header(std::string_view text) {
  const json header = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) fail("the safetensors header is not a JSON object");
  std::vector<Entry> entries;
  for (const auto& item : header.items()) {
    if (item.key() != kMetadata) entries.push_back(read_entry(item.key(), item.value()));
  }
  std::ranges::sort(entries, {}, [](const Entry& entry) { return std::pair(entry.begin, entry.end); });
  return entries;
}

// The tensors must cover the data exactly, which also bounds what a file can make us allocate.
void check_coverage(const std::vector<Entry>& entries, int64_t size) {
  int64_t covered = 0;
  for (const Entry& entry : entries) {
    if (entry.end > size) {
      fail("the file is truncated: tensor {} ends at byte {} of the data, but there are {}", quote(entry.name),
           entry.end, size);
    }
    if (entry.begin != covered) {
      fail("tensor {} starts at byte {} of the data, but those before it end at {}", quote(entry.name), entry.begin,
           covered);
    }
    covered = entry.end;
  }
  if (covered != size) fail("the last {} bytes belong to no tensor", size - covered);
}

std::map<std::string, Tensor> decode(std::string_view file) {
  const std::string_view header = header_of(file);
  const auto data = std::as_bytes(std::span(file.substr(kLengthBytes + header.size())));
  const std::vector<Entry> entries = read_header(header);
  check_coverage(entries, std::ssize(data));
  std::map<std::string, Tensor> tensors;
  for (const Entry& entry : entries) {
    const std::span<std::byte> bytes = tensors.emplace(entry.name, entry.type).first->second.bytes();
    std::ranges::copy(data.subspan(entry.begin, bytes.size()), bytes.begin());
    if (entry.type.dtype == DType::Pred)
      std::ranges::replace_if(bytes, [](std::byte b) { return b != std::byte{0}; }, std::byte{1});
  }
  return tensors;
}

}  // namespace

std::map<std::string, Tensor> load_tensors(const std::string& path) {
  const std::string file = read_file(path);
  try {
    return decode(file);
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
  if (tensor.type() != TensorType{ir::host_type(expected.dtype), expected.shape}) {
    const bool right_element =
        tensor.type().dtype == expected.dtype || tensor.type().dtype == ir::host_type(expected.dtype);
    fail("{} has the wrong {}: it is {}, but the program expects {}{}", name, right_element ? "shape" : "element type",
         to_string(tensor.type()), to_string(expected),
         ir::is_int4(expected.dtype) ? format(", stored one to a byte as {}", stored_name(expected.dtype)) : "");
  }
  Tensor narrowed(expected);
  std::ranges::copy(tensor.bytes(), narrowed.bytes().begin());
  ir::check_codes(narrowed, name);
  return narrowed;
}

}  // namespace fusemm
