#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>

#include "fusemm/graph.h"
#include "readers/module.h"
#include "support/text.h"

// A reader may refuse its input with an Error. Any other exception, a sanitizer's report or a hang is a find.
namespace fusemm::fuzz {

inline std::string_view text_of(const std::uint8_t* data, std::size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

inline void require(bool holds, const char* promise) {
  if (holds) return;
  std::fprintf(stderr, "broken promise: %s\n", promise);
  std::abort();
}

/// What `read` returns, or nothing if it refuses.
template <class Read>
auto unless_refused(const Read& read) -> std::optional<decltype(read())> {
  try {
    return read();
  } catch (const Error& error) {
    const std::string_view message = error.what();
    require(!message.empty() && message.find('\n') == std::string_view::npos, "a refusal is one line");
    return std::nullopt;
  }
}

/// The path of a file in memory that holds `contents` until the next call.
inline std::string file_with(std::string_view contents) {
  static const int file = memfd_create("fuzz", 0);
  require(ftruncate(file, 0) == 0 && pwrite(file, contents.data(), contents.size(), 0) == std::ssize(contents),
          "the scratch file can be written");
  return format("/proc/self/fd/{}", file);
}

/// The parser is named, so that a mutation never hands its input to the other one.
inline void read_program(readers::Module (&parse)(readers::Source), std::string_view text) {
  const std::optional<Graph> graph = unless_refused([&] { return readers::lower(parse({text, "fuzz"})); });
  if (!graph) return;
  const Graph again = Graph::parse(to_string(*graph));
  require(again.parameter_types() == graph->parameter_types() && again.result_types() == graph->result_types(),
          "a printed graph reads back with the same types");
}

}  // namespace fusemm::fuzz
