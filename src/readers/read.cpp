#include "fusemm/graph.h"
#include "readers/module.h"
#include "support/files.h"

namespace fusemm {
namespace {

// Names the mistakes that would otherwise be reported as one stray byte.
void refuse_other_files(readers::Scanner scanner) {
  if (scanner.at_end()) scanner.fail("the text is empty; expected an HLO or StableHLO program");
  if (scanner.sees("ML\xefR")) scanner.fail("this is MLIR bytecode; give the program as text");
  if (scanner.sees("\xff\xfe") || scanner.sees("\xfe\xff")) scanner.fail("this is UTF-16; save the program as UTF-8");
  if (scanner.sees("\"builtin.module\""))
    scanner.fail("this module is in MLIR's generic form; print it in the default form");
}

[[noreturn]] void fail_too_long(std::string_view file_name) {
  fail("{}: the text is larger than {} MiB; pass large constants as parameters", readers::Source{"", file_name}.label(),
       readers::kMaxTextBytes >> 20);
}

bool is_mlir(readers::Scanner scanner) {
  if (scanner.sees("#") || scanner.peek_word() == "func.func") return true;
  if (!scanner.accept_word("module") || scanner.sees("(")) return false;
  // HLO may start with a computation that is named "module".
  return !scanner.accept("{") || scanner.sees("func.") || scanner.sees("sdy.") || scanner.sees("}");
}

}  // namespace

Graph Graph::parse(std::string_view text, std::string_view file_name) {
  if (text.size() > readers::kMaxTextBytes) fail_too_long(file_name);
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  const readers::Source source{text, file_name};
  const readers::Scanner start(source);
  refuse_other_files(start);
  return readers::lower(is_mlir(start) ? readers::parse_stablehlo(source) : readers::parse_hlo(source));
}

Graph Graph::read(const std::string& path) {
  FileReader file(path);
  if (file.remaining().value_or(0) > readers::kMaxTextBytes) fail_too_long(path);
  const std::string text = file.read(readers::kMaxTextBytes);
  if (!file.read(1).empty()) fail_too_long(path);
  return parse(text, path);
}

}  // namespace fusemm
