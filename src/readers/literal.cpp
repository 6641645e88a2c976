#include "readers/literal.h"

#include <charconv>
#include <cmath>
#include <cstring>
#include <optional>

#include "host/scalar.h"

namespace fusemm::readers {
namespace {

template <class Number, class... Base>
std::optional<Number> parse_whole(std::string_view text, Base... base) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number, base...);
  if (error != std::errc{} || end != text.data() + text.size()) return std::nullopt;
  return number;
}

// Nothing unless the text is a value that the type can hold. Hexadecimal gives the bits.
std::optional<host::Scalar> parse_element(std::string_view text, DType dtype) {
  if (dtype == DType::Pred && (text == "true" || text == "false")) return int64_t{text == "true" ? 1 : 0};
  if (text.starts_with("0x")) {
    const auto bits = parse_whole<std::uint64_t>(text.substr(2), 16);
    if (!bits || *bits >> (bits_of(dtype) - 1) > 1) return std::nullopt;
    return host::read_element(reinterpret_cast<const std::byte*>(&*bits), dtype, 0);
  }
  if (text.starts_with('+')) text.remove_prefix(1);
  if (!ir::is_float(dtype)) {
    const auto integer = parse_whole<int64_t>(text);
    if (!integer || host::convert(*integer, dtype) != host::Scalar(*integer)) return std::nullopt;
    return *integer;
  }
  const auto real = parse_whole<double>(text);
  if (!real || (!ir::info(dtype).has_nan && !(std::abs(*real) <= ir::largest(dtype)))) return std::nullopt;
  const host::Scalar rounded = host::convert(*real, dtype);
  if (std::isfinite(*real) && !std::isfinite(host::to_double(rounded))) return std::nullopt;
  return rounded;
}

[[noreturn]] void fail_elided(Scanner& scanner) {
  scanner.fail(
      "this constant was elided when the program was printed, so its values are lost; print large constants "
      "too (in JAX, use lower(...).as_text()) or pass it as a parameter");
}

class NestedLists {
 public:
  NestedLists(Scanner& scanner, std::string_view open, std::string_view close)
      : scanner_(scanner), open_(open), close_(close) {}

  Tensor read(const TensorType& type) {
    // A short text must not make us allocate a huge tensor. Each element takes a digit and a comma or a bracket.
    if (2 * type.elements() - 1 > static_cast<int64_t>(scanner_.remaining())) {
      scanner_.fail(format("the text ends before the {} elements of {}", type.elements(), to_string(type)));
    }
    Tensor tensor(type);
    read_level(tensor, 0);
    return tensor;
  }

 private:
  void read_level(Tensor& tensor, std::size_t depth) {
    const TensorType& type = tensor.type();
    if (depth == type.shape.size()) return host::set_element(tensor, index_++, read_element(type.dtype));
    const Position start = scanner_.position();
    const int64_t size = type.shape[depth];
    const auto refuse = [&](std::string_view found) {
      scanner_.fail_at(start, format("dimension {} of {} has {} entries, but this list has {}", depth, to_string(type),
                                     size, found));
    };
    int64_t count = 0;
    scanner_.list(open_, close_, [&] {
      if (++count > size) refuse("more");
      read_level(tensor, depth + 1);
    });
    if (count != size && (count > 0 || type.elements() > 0)) refuse(std::to_string(count));
  }

  host::Scalar read_element(DType dtype) {
    if (scanner_.sees("...")) fail_elided(scanner_);
    const Position start = scanner_.position();
    const std::string_view text = scanner_.number();
    if (text.ends_with("nan") && scanner_.sees("(")) scanner_.skip_group();  // Its payload.
    const std::optional<host::Scalar> value = parse_element(text, dtype);
    if (!value) scanner_.fail_at(start, format("{} is not a value of type {}", quote(text), name_of(dtype)));
    return *value;
  }

  Scanner& scanner_;
  std::string_view open_, close_;
  int64_t index_ = 0;
};

std::vector<std::byte> read_hex_string(Scanner& scanner) {
  const Position start = scanner.position();
  const std::string_view text = scanner.string();
  std::vector<std::byte> bytes;
  for (std::size_t i = 2; i + 1 < text.size(); i += 2) {
    if (const auto byte = parse_whole<std::uint8_t>(text.substr(i, 2), 16)) bytes.push_back(std::byte{*byte});
  }
  if (!text.starts_with("0x") || 2 + 2 * bytes.size() != text.size()) {
    scanner.fail_at(start, "expected \"0x\" and pairs of hexadecimal digits");
  }
  return bytes;
}

// MLIR's raw storage: little-endian, a byte for each 4-bit number, and a bit or a byte for each boolean.
Tensor read_raw_literal(Scanner& scanner, const TensorType& type) {
  const Position start = scanner.position();
  const std::vector<std::byte> bytes = read_hex_string(scanner);
  const int64_t width = ir::bytes_of(type.dtype, 1);
  const int64_t size = std::ssize(bytes);
  const bool has_bits = type.dtype == DType::Pred && size == ceil_div(type.elements(), 8);
  if (!has_bits && size != width && size != width * type.elements()) {
    scanner.fail_at(start,
                    format("{} takes {} bytes, but this has {}", to_string(type), width * type.elements(), size));
  }
  Tensor tensor(size == width && !has_bits ? TensorType{type.dtype, {}} : type);
  const int64_t count = tensor.type().elements();
  for (int64_t i = 0; i < count; ++i) {
    if (type.dtype == DType::Pred) {
      tensor.set(i, (has_bits ? (bytes[i / 8] >> (i % 8)) & std::byte{1} : bytes[i]) == std::byte{0} ? 0 : 1);
    } else if (ir::is_sub_byte(type.dtype)) {
      host::set_element(tensor, i, host::read_element(&bytes[i], type.dtype, 0));
    } else {
      std::memcpy(&tensor.bytes()[i * width], &bytes[i * width], width);
    }
  }
  return tensor;
}

Tensor read_dense_contents(Scanner& scanner, const TensorType& type) {
  if (scanner.sees(">") && type.elements() == 0) return Tensor(type);
  if (scanner.sees("\"")) return read_raw_literal(scanner, type);
  return NestedLists(scanner, "[", "]").read(scanner.sees("[") ? type : TensorType{type.dtype, {}});
}

}  // namespace

Tensor read_hlo_literal(Scanner& scanner, const TensorType& type) {
  if (Scanner ahead = scanner; ahead.accept("{") && ahead.sees("...")) fail_elided(scanner);
  return NestedLists(scanner, "{", "}").read(type);
}

Tensor read_dense_literal(Scanner& scanner, const TensorType& type) {
  if (scanner.peek_word() == "dense_resource") fail_elided(scanner);
  scanner.expect("dense");
  scanner.expect("<");
  Tensor tensor = read_dense_contents(scanner, type);
  scanner.expect(">");
  return tensor;
}

}  // namespace fusemm::readers
