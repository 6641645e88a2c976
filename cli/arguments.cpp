#include <CLI/CLI.hpp>
#include <filesystem>

#include "cli/commands.h"
#include "cli/terminal.h"
#include "fusemm/tune.h"
#include "support/text.h"

namespace fusemm::cli {
namespace {

/// An option whose words stand for values.
template <class Target, class Value = Target>
void add_choice(CLI::App& command, const std::string& name, Target& target,
                const std::vector<std::pair<std::string, Value>>& choices, const std::string& help) {
  std::vector<std::string> words;
  for (const auto& choice : choices) words.push_back(choice.first);
  const auto choose = [=, &target](const std::string& given) {
    for (const auto& [word, value] : choices) {
      if (word != given) continue;
      target = value;
      return;
    }
    fail("{} must be one of {}, not '{}'", name, join(words), given);
  };
  command.add_option_function<std::string>(name, choose, help)->type_name(join(words, "|"));
}

CLI::Option* add_text(CLI::App& command, const std::string& name, const std::string& kind, std::string& target,
                      const std::string& help) {
  const auto refuse_empty = [](const std::string& given) { return given.empty() ? "must not be empty" : ""; };
  return command.add_option(name, target, help)->type_name(kind)->check(refuse_empty);
}

void add_device(CLI::App& command, Arguments& a, const std::string& help) {
  add_choice(command, "--device", a.options.device,
             {{"auto", Device::Auto}, {"cpu", Device::Cpu}, {"cuda", Device::Cuda}}, help);
}

void add_target(CLI::App& command, Arguments& a) {
  add_text(command, "--target", "NAME", a.options.target, "Such as sm_90, h20 or cpu. Default: this GPU, else sm_90");
}

/// Returns the PROGRAM option.
CLI::Option* add_program(CLI::App& command, Arguments& a) {
  Options& options = a.options;
  CLI::Option* program = add_text(command, "PROGRAM", "FILE", a.program, "HLO or StableHLO text");
  command.add_option("--constant", options.constants, "Parameter N is a weight, prepared once. Repeatable")
      ->type_name("N")
      ->allow_extra_args(false)
      ->needs(program);
  add_text(command, "--backend", "NAME", options.backend, "Use native, cublaslt or cudnn for every matmul, or fail");
  add_text(command, "--kernel", "PREFIX", options.kernel,
           "Use a kernel such as 'portable' or 'attention keys=64', or fail");
  add_choice<std::optional<Precision>, Precision>(command, "--accumulate", options.precision,
                                                  {{"precise", Precision::Precise}, {"fast", Precision::Fast}},
                                                  "How FP8 matmuls are summed. Default: as the program says");
  add_choice(command, "--cudnn-fusion-level", options.cudnn_fusion_level, {{"0", 0}, {"1", 1}, {"2", 2}},
             "Where cuDNN may be chosen: nowhere (default), from Blackwell on, from Ampere on");
  command.add_flag("--strict", options.strict,
                   "Fail if any work is left outside the matmul, attention and route steps");
  command.add_flag("--batch-invariant", options.batch_invariant, "Give a row the same bits in any batch");
  command.add_flag_callback(
      "--no-overlap", [&options] { options.overlap = false; }, "Start no kernel before the one ahead of it ends");
  return program;
}

void add_run(CLI::App& command, Arguments& a) {
  add_program(command, a)->required();
  add_text(command, "--inputs", "FILE", a.inputs, "Safetensors named arg0, arg1, ... Default: random");
  add_text(command, "--output", "FILE", a.output, "Write safetensors named out0, out1, ...");
  add_device(command, a, "Default: the GPU if there is one");
  command.add_flag("--check", a.check, "Compare with the reference, and fail if the error is too large");
}

void add_explain(CLI::App& command, Arguments& a) {
  add_program(command, a)->required();
  add_target(command, a);
  CLI::Option* json = command.add_flag("--json", a.json, "Print JSON");
  command.add_flag("--dot", a.dot, "Draw the graph and its steps for Graphviz")->excludes(json);
}

void add_compile(CLI::App& command, Arguments& a) {
  add_program(command, a)->required();
  add_target(command, a);
  add_text(command, "--dump", "DIR", a.dump, "Write each kernel's source, cubin and log here");
}

void add_tune(CLI::App& command, Arguments& a) {
  add_program(command, a)->required();
  command.add_flag("--all", a.all, "List every candidate with its estimate and its time");
}

void add_bench(CLI::App& command, Arguments& a) {
  CLI::Option* program = add_program(command, a);
  add_text(command, "--suite", "CSV", a.suite, "Cases to time, in the columns family and case")->excludes(program);
  command.add_option("--family", a.families, "Only these families")->type_name("NAME")->excludes(program);
  command.add_option("--case", a.cases, "These sizes, such as MxNxK, not the suite's")
      ->type_name("SIZES")
      ->excludes(program);
  add_text(command, "--csv", "FILE", a.csv, "Write the rows here too");
  add_device(command, a, "Default: the GPU. The CPU is for trying a suite out");
  CLI::Option* tune = command.add_flag("--tune", a.tune, "Compare the cost model's choice with the tuner's");
  command.add_flag("--all", a.all, "With --tune, write every candidate")->needs(tune);
}

void refuse_to_overwrite_inputs(const Arguments& a) {
  for (const std::string& output : {a.output, a.csv}) {
    for (const std::string& input : {a.program, a.inputs, a.suite, tuning_file()}) {
      std::error_code missing;
      // A terminal or a socket may well be both.
      if (std::filesystem::is_regular_file(output, missing) && std::filesystem::equivalent(output, input, missing))
        fail("writing {} would destroy the input {}; name another file", output, input);
    }
  }
}

/// The Python package's own `fusemm` takes this command, and leaves the others to this program.
void add_quantize(CLI::App& command, Arguments&) {
  command.preparse_callback([](std::size_t) {
    fail("quantize needs the Python package: install \"fusemm[models]\", and run python -m fusemm quantize");
  });
}

struct Command {
  const char* name;
  const char* help;
  void (*add_options)(CLI::App&, Arguments&);
  void (*run)(const Arguments&);
};

constexpr Command kCommands[] = {
    {"run", "Run a program", add_run, run_command},
    {"explain", "Show what is fused, what is not and why", add_explain, explain_command},
    {"compile", "Fill the kernel cache. Needs no GPU", add_compile, compile_command},
    {"tune", "Time every candidate kernel and record the fastest", add_tune, tune_command},
    {"bench", "Time and check each back end on a program or a suite", add_bench, bench_command},
    {"quantize", "Quantize a model, and write it to a folder", add_quantize, nullptr},
    {"info", "Show the device, the libraries and the cache", [](CLI::App&, Arguments&) {}, info_command},
};

}  // namespace

std::optional<Arguments> parse_arguments(int count, const char* const* words) {
  Arguments arguments;
  CLI::App app("Runs a matmul and what surrounds it as one kernel.", "fusemm");
  app.set_version_flag("--version", version());
  app.require_subcommand(0, 1);
  app.get_formatter()->column_width(34);
  std::vector<std::string> names;
  for (const Command& command : kCommands) {
    CLI::App& parser = *app.add_subcommand(command.name, command.help);
    command.add_options(parser, arguments);
    parser.callback([&] { arguments.command = command.run; });
    names.emplace_back(command.name);
  }
  try {
    app.parse(count, words);
  } catch (const CLI::Success& request) {
    std::ostringstream text;
    app.exit(request, text);
    print(text.str());
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    const std::vector<CLI::App*> given = app.get_subcommands();
    fail("{} (see fusemm {}--help)", error.what(), given.empty() ? "" : given[0]->get_name() + " ");
  }
  if (arguments.command == nullptr) fail("give a command: {} (see fusemm --help)", join(names));
  if (arguments.options.backend == "cpu" && arguments.command == bench_command) arguments.options.device = Device::Cpu;
  refuse_to_overwrite_inputs(arguments);
  return arguments;
}

}  // namespace fusemm::cli
