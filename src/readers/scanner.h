#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "ir/graph.h"
#include "readers/limits.h"
#include "support/text.h"

namespace fusemm::readers {

/// A byte offset into a program's text.
using Position = std::size_t;

/// An Error that already says where.
class SourceError : public Error {
 public:
  using Error::Error;
};

struct Source {
  std::string_view text;
  std::string_view file_name;

  std::string_view label() const { return file_name.empty() ? "<text>" : file_name; }
  /// Throws "file:line:column: message".
  [[noreturn]] void fail_at(Position position, std::string_view message) const;
};

/// Text from a program, made safe and short enough for a message, in quotes.
std::string quote(std::string_view text);

/// A name as it is kept for showing: short, and without control characters.
std::string shown_name(std::string_view name);

/// The lexer of both formats. The parser says which token it wants, because neither format splits into tokens without
/// context: 16x32xf32, 0_3x0_15. Every call first skips spaces and comments. A copy is a way to look ahead.
class Scanner {
 public:
  explicit Scanner(Source source, Position start = 0) : source_(source), next_(start) {}

  /// Where the next token starts.
  Position position();
  /// The next character, or 0 at the end.
  char peek();
  bool at_end() { return position() == source_.text.size(); }
  bool at_digit();
  std::size_t remaining() { return source_.text.size() - position(); }

  bool sees(std::string_view punctuation);
  bool accept(std::string_view punctuation);
  void expect(std::string_view punctuation);

  /// Words are letters, digits and `_.-$`. This gives the next one, which may be empty, and leaves it there.
  std::string_view peek_word();
  bool accept_word(std::string_view word);
  std::string_view word(std::string_view what);
  /// A word, or the text between double quotes with its escapes left in.
  std::string_view word_or_string(std::string_view what);
  std::string_view string();
  int64_t integer();
  /// The text of a number of any kind, such as -3.e-02, 0xFF80 or inf.
  std::string_view number();

  /// Calls `item` for each item of a list with commas.
  template <class Item>
  void list(std::string_view open, std::string_view close, Item item) {
    expect(open);
    if (accept(close)) return;
    do {
      item();
    } while (accept(","));
    if (!accept(close)) fail_expected(format("',' or '{}'", close));
  }
  ir::Dims integers(std::string_view open, std::string_view close);

  /// Passes over a bracket and all up to its partner, and returns that text. Inside `<`, angles are brackets too.
  std::string_view skip_group();
  /// Passes over strings, groups and other characters up to the next space, comma or closing bracket.
  std::string_view skip_run(bool angles_are_brackets);

  [[noreturn]] void fail(std::string_view message) { fail_at(position(), message); }
  [[noreturn]] void fail_at(Position position, std::string_view message) const { source_.fail_at(position, message); }
  [[noreturn]] void fail_expected(std::string_view what);
  /// Comes before each type, region or dictionary, which lies inside `depth` others.
  void enter(int depth);

  const Source& source() const { return source_; }

 private:
  std::string_view take(std::size_t length);
  void count_token();
  void check_depth(int64_t depth);

  Source source_;
  Position next_;
  int64_t tokens_ = 0;
};

}  // namespace fusemm::readers
