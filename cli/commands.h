#pragma once

#include <optional>
#include <string>
#include <vector>

#include "fusemm/options.h"

namespace fusemm::cli {

/// The command line. Each command reads the fields of its own options.
struct Arguments {
  void (*command)(const Arguments&) = nullptr;
  std::string program;
  Options options;

  std::string inputs, output;
  bool check = false;
  bool json = false, dot = false;
  std::string dump;
  bool all = false;

  std::string suite, csv;
  std::vector<std::string> families, cases;
  bool tune = false;
};

/// Nothing if the help or the version was asked for, and has been printed.
std::optional<Arguments> parse_arguments(int count, const char* const* words);

std::string version();

// Each throws an Error to fail.
void run_command(const Arguments& arguments);
void explain_command(const Arguments& arguments);
void compile_command(const Arguments& arguments);
void tune_command(const Arguments& arguments);
void bench_command(const Arguments& arguments);
void info_command(const Arguments& arguments);

}  // namespace fusemm::cli
