#include "readers/scanner.h"

#include <algorithm>
#include <charconv>

namespace fusemm::readers {
namespace {

constexpr auto kNowhere = std::string_view::npos;

bool is_space(char c) { return c == ' ' || (c >= '\t' && c <= '\r'); }
bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_alphanumeric(char c) { return is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }
bool is_one_of(char c, std::string_view set) { return set.find(c) != kNowhere; }

}  // namespace

void Source::fail_at(Position position, std::string_view message) const {
  const std::string_view before = text.substr(0, position);
  const auto line = std::ranges::count(before, '\n') + 1;
  const auto starts_character = [](char c) { return (c & 0xC0) != 0x80; };  // In UTF-8.
  const auto column = std::ranges::count_if(before.substr(before.rfind('\n') + 1), starts_character) + 1;
  constexpr std::size_t kLongest = 2000;  // A message may list all of a huge tuple.
  throw SourceError(format("{}:{}:{}: {}{}", label(), line, column, message.substr(0, kLongest),
                           message.size() > kLongest ? "..." : ""));
}

std::string quote(std::string_view text) {
  constexpr std::size_t kLongest = 80;
  std::string shown;
  for (const unsigned char c : text.substr(0, kLongest)) {
    shown += c >= ' ' && c <= '~' ? std::string(1, static_cast<char>(c)) : format("\\x{:02x}", c);
  }
  return format("'{}{}'", shown, text.size() > kLongest ? "..." : "");
}

std::string shown_name(std::string_view name) {
  std::string shown(name.substr(0, kMaxNameBytes));
  std::ranges::replace_if(shown, [](unsigned char c) { return c < ' ' || c == 0x7f; }, '?');
  return shown;
}

Position Scanner::position() {
  const std::string_view text = source_.text;
  while (next_ < text.size()) {
    if (is_space(text[next_])) {
      ++next_;
    } else if (text.substr(next_).starts_with("//")) {
      next_ = std::min(text.find_first_of("\r\n", next_), text.size());
    } else if (text.substr(next_).starts_with("/*")) {
      const Position end = text.find("*/", next_ + 2);
      if (end == kNowhere) fail_at(next_, "the text ends inside this comment");
      next_ = end + 2;
    } else {
      break;
    }
  }
  return next_;
}

std::string_view Scanner::take(std::size_t length) {
  const std::string_view taken = source_.text.substr(next_, length);
  next_ += length;
  return taken;
}

void Scanner::count_token() {
  if (++tokens_ > kMaxTokens) fail(format("the program has more than {} names, numbers and types", kMaxTokens));
}

char Scanner::peek() { return at_end() ? '\0' : source_.text[next_]; }

bool Scanner::at_digit() { return is_digit(peek()); }

bool Scanner::sees(std::string_view punctuation) { return source_.text.substr(position()).starts_with(punctuation); }

bool Scanner::accept(std::string_view punctuation) {
  if (!sees(punctuation)) return false;
  take(punctuation.size());
  return true;
}

void Scanner::expect(std::string_view punctuation) {
  if (!accept(punctuation)) fail_expected(quote(punctuation));
}

std::string_view Scanner::peek_word() {
  const std::string_view rest = source_.text.substr(position());
  std::size_t length = 0;
  while (length < rest.size() && (is_alphanumeric(rest[length]) || is_one_of(rest[length], "_.-$")) &&
         !rest.substr(length).starts_with("->")) {
    ++length;
  }
  return rest.substr(0, length);
}

bool Scanner::accept_word(std::string_view word) { return peek_word() == word && accept(word); }

std::string_view Scanner::word(std::string_view what) {
  const std::size_t length = peek_word().size();
  if (length == 0) fail_expected(what);
  count_token();
  return take(length);
}

std::string_view Scanner::word_or_string(std::string_view what) {
  if (peek() != '"') return word(what);
  count_token();
  return string();
}

std::string_view Scanner::string() {
  if (peek() != '"') fail_expected("a string");
  const std::string_view rest = source_.text.substr(next_);
  for (std::size_t end = 1; end < rest.size(); ++end) {
    if (rest[end] == '"') return take(end + 1).substr(1, end - 1);
    if (rest[end] == '\\') ++end;
  }
  fail("the text ends inside this string");
}

int64_t Scanner::integer() {
  const std::string_view rest = source_.text.substr(position());
  int64_t value = 0;
  const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), value);
  if (error == std::errc::result_out_of_range) fail(format("{} is too large", quote(peek_word())));
  if (error != std::errc{}) fail_expected("an integer");
  count_token();
  take(end - rest.data());
  return value;
}

std::string_view Scanner::number() {
  const std::string_view rest = source_.text.substr(position());
  const auto end = std::ranges::find_if_not(rest, [](char c) { return is_alphanumeric(c) || is_one_of(c, "+-."); });
  if (end == rest.begin()) fail_expected("a number");
  return take(end - rest.begin());
}

ir::Dims Scanner::integers(std::string_view open, std::string_view close) {
  ir::Dims values;
  list(open, close, [&] { values.push_back(integer()); });
  return values;
}

std::string_view Scanner::skip_group() {
  const Position start = position();
  const std::string_view openers = peek() == '<' ? "([{<" : "([{";
  const std::string_view closers = std::string_view(")]}>").substr(0, openers.size());
  if (!is_one_of(peek(), openers)) fail_expected("an opening bracket");
  std::string awaited;
  do {
    const char c = peek();
    if (c == '"') {
      string();
    } else if (accept("->") || accept("<=")) {
      continue;
    } else if (is_one_of(c, openers)) {
      check_depth(std::ssize(awaited));
      awaited += closers[openers.find(take(1))];
    } else if (at_end() || is_one_of(c, closers)) {
      expect(awaited.substr(awaited.size() - 1));
      awaited.pop_back();
    } else {
      take(1);
    }
  } while (!awaited.empty());
  return source_.text.substr(start, next_ - start);
}

std::string_view Scanner::skip_run(bool angles_are_brackets) {
  const Position start = position();
  while (next_ < source_.text.size()) {
    const char c = source_.text[next_];
    if (is_space(c) || is_one_of(c, ",/)]}") || (angles_are_brackets && c == '>')) break;
    if (c == '"') {
      string();
    } else if (is_one_of(c, angles_are_brackets ? "([{<" : "([{")) {
      skip_group();
    } else if (!accept("->")) {
      take(1);
    }
  }
  if (next_ == start) fail_expected("a value");
  return source_.text.substr(start, next_ - start);
}

void Scanner::fail_expected(std::string_view what) {
  if (at_end()) fail(format("expected {}, but the text ends here", what));
  const std::string_view found = source_.text.substr(next_, std::max<std::size_t>(peek_word().size(), 1));
  fail(format("expected {}, found {}", what, quote(found)));
}

void Scanner::enter(int depth) {
  count_token();
  check_depth(depth);
}

void Scanner::check_depth(int64_t depth) {
  if (depth > kMaxNesting) fail(format("this is nested more than {} deep", kMaxNesting));
}

}  // namespace fusemm::readers
