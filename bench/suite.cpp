#include "bench/suite.h"

#include <algorithm>
#include <charconv>
#include <tuple>

#include "support/files.h"
#include "support/text.h"

namespace fusemm::bench {
namespace {

/// Each part without the blanks and quotes around it.
std::vector<std::string_view> split(std::string_view text, char separator) {
  constexpr std::string_view kPadding = " \t\r\"";
  std::vector<std::string_view> parts;
  for (std::size_t begin = 0; begin <= text.size();) {
    const std::size_t end = std::min(text.find(separator, begin), text.size());
    std::string_view part = text.substr(begin, end - begin);
    part = part.substr(0, part.find_last_not_of(kPadding) + 1);
    parts.push_back(part.substr(std::min(part.find_first_not_of(kPadding), part.size())));
    begin = end + 1;
  }
  return parts;
}

// Attention's cases look like those of routed layers, so these are only for a family that is named.
bool is_case_of(const Family& family, std::string_view text, bool is_named) {
  const std::size_t count = split(text, 'x').size();
  if (count == 5) return family.form == Form::Attention || (family.form == Form::Routed && is_named);
  return family.form == (count == 4 ? Form::GxMxNxK : Form::MxNxK);
}

std::string_view description_of(Form form) {
  switch (form) {
    case Form::MxNxK: return "MxNxK with three positive sizes, such as 16x4096x4096";
    case Form::GxMxNxK: return "GxMxNxK with four positive sizes, such as 32x4x4096x7168";
    case Form::Routed: return "tokens x experts x top k x H x I, all positive, such as 16x128x8x2048x768";
    default: return "requests x query heads x KV heads x head size x length, all positive, such as 16x32x8x128x4096";
  }
}

Size parse_size(std::string_view text, Form form, std::string_view place) {
  std::vector<int64_t> sizes;
  for (const std::string_view part : split(text, 'x')) {
    int size = 0;
    const bool whole = std::from_chars(part.begin(), part.end(), size).ptr == part.end();
    sizes.push_back(whole ? size : 0);
  }
  if (std::ranges::min(sizes) >= 1) {
    if (form == Form::MxNxK && sizes.size() == 3) return {sizes[0], sizes[1], sizes[2]};
    if (form == Form::GxMxNxK && sizes.size() == 4) return {sizes[1], sizes[2], sizes[3], sizes[0]};
    if (form == Form::Attention && sizes.size() == 5) return {sizes[1], sizes[3], sizes[4], sizes[0], sizes[2]};
    if (form == Form::Routed && sizes.size() == 5)
      return {.m = sizes[0], .n = sizes[3], .k = sizes[4], .experts = sizes[1], .top_k = sizes[2]};
  }
  fail("{}: '{}' is not {}", place, text, description_of(form));
}

template <class T>
void add_once(std::vector<T>& items, const T& item) {
  if (std::ranges::find(items, item) == items.end()) items.push_back(item);
}

Suite read_suite(const std::string& path) {
  const std::string text = read_file(path);
  const std::vector<std::string_view> lines = split(text, '\n');
  const std::vector<std::string_view> header = split(lines.front(), ',');
  const auto column = [&](std::string_view name) -> std::size_t {
    const auto found = std::ranges::find(header, name);
    if (found == header.end()) fail("{}:1: a suite needs a column named '{}'", path, name);
    return found - header.begin();
  };
  const std::size_t family_column = column("family"), case_column = column("case");

  Suite suite;
  for (std::size_t i = 1; i < lines.size(); ++i) {
    if (lines[i].empty()) continue;
    const std::string place = format("{}:{}", path, i + 1);
    const std::vector<std::string_view> cells = split(lines[i], ',');
    if (cells.size() <= std::max(family_column, case_column)) fail("{}: the row lacks its family or its case", place);
    if (const Family* family = family_named(cells[family_column])) {
      suite.cases.push_back({family, parse_size(cells[case_column], family->form, place)});
    } else {
      add_once(suite.skipped, std::string(cells[family_column]));
    }
  }
  return suite;
}

const Family* require_family(std::string_view name) {
  if (const Family* family = family_named(name)) return family;
  std::vector<std::string_view> names;
  for (const Family& family : families()) names.push_back(family.name);
  fail("there is no benchmark family '{}'; there are {}", name, join(names));
}

std::vector<const Family*> select_families(const Selection& selection, const Suite& listed) {
  std::vector<const Family*> selected;
  if (!selection.families.empty()) {
    for (const std::string& name : selection.families) add_once(selected, require_family(name));
  } else if (!selection.suite.empty()) {
    for (const Case& item : listed.cases) add_once(selected, item.family);
  } else {
    for (const Family& family : families()) selected.push_back(&family);
  }
  return selected;
}

std::vector<Size> select_sizes(const Selection& selection, const Suite& listed, const Family* family) {
  std::vector<Size> sizes;
  const auto suits = [&](const std::string& text) { return is_case_of(*family, text, !selection.families.empty()); };
  // A family that is named must not go without a word.
  const bool insists = !selection.families.empty() && std::ranges::none_of(selection.sizes, suits);
  for (const std::string& text : selection.sizes) {
    if (insists || suits(text)) sizes.push_back(parse_size(text, family->form, "--case"));
  }
  if (!selection.sizes.empty()) return sizes;
  for (const std::string_view lender : {family->name, family->sibling, std::string_view()}) {
    for (const Case& item : listed.cases) {
      if (lender.empty() ? item.family->form == family->form : item.family->name == lender) sizes.push_back(item.size);
    }
    if (!sizes.empty()) break;
  }
  return sizes;
}

}  // namespace

std::string Case::name() const {
  if (family->form == Form::Attention) return join(Shape{size.groups, size.m, size.kv_heads, size.n, size.k}, "x");
  if (family->form == Form::Routed) return join(Shape{size.m, size.experts, size.top_k, size.n, size.k}, "x");
  return format("{}{}x{}x{}", family->form == Form::MxNxK ? "" : format("{}x", size.groups), size.m, size.n, size.k);
}

Suite select_cases(const Selection& selection) {
  const Suite listed = selection.suite.empty() ? Suite{} : read_suite(selection.suite);
  Suite suite;
  if (selection.families.empty()) suite.skipped = listed.skipped;
  for (const Family* family : select_families(selection, listed)) {
    for (const Size& size : select_sizes(selection, listed, family)) suite.cases.push_back({family, size});
  }
  if (suite.cases.empty()) fail("{} has no case of a family that is built", selection.suite);

  std::ranges::sort(suite.cases, {}, [](const Case& c) {
    return std::tuple(c.size.k, c.size.n, c.family, c.size.groups, c.size.kv_heads, c.size.experts, c.size.top_k,
                      c.size.m);
  });
  suite.cases.erase(std::unique(suite.cases.begin(), suite.cases.end()), suite.cases.end());
  return suite;
}

}  // namespace fusemm::bench
