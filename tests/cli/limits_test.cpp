// The limits of docs/reference/reliability.md, and programs as people save them.

#include <filesystem>
#include <functional>

#include "support/files.h"
#include "support/text.h"
#include "tests/cli/command.h"

namespace fusemm::cli {
namespace {

using testing::HasSubstr;

using SavedPrograms = CommandTest;

/// With 2 GB of memory. The CPU time is looser than the second that a refusal takes, for slow machines.
class Limits : public CommandTest {
 protected:
  Limits() { prelude_ = "ulimit -v 2000000 && ulimit -t 5"; }

  std::string refusal_of(const std::string& text) const {
    write("p", text);
    return fails("explain p");
  }
};

std::string lines(int count, const std::function<std::string(int)>& line) {
  std::string text;
  for (int i = 0; i < count; ++i) text += line(i);
  return text;
}

std::string repeated(int count, const std::string& text) {
  std::string all;
  while (count-- > 0) all += text;
  return all;
}

/// An entry that inlines `body`, which may use the parameter x, 4,096 times.
std::string called_often(const std::string& body) {
  const auto level = [](int i) {
    return format("f{} {{ x = f32[] parameter(0) a = call(x), to_apply=f{} b = call(a), to_apply=f{} }}\n", i + 1, i,
                  i);
  };
  return format("f0 {{ x = f32[] parameter(0) {} }}\n{}", body, lines(12, level));
}

TEST_F(Limits, TextThatIsTooLong) {
  write("sparse", "");
  std::filesystem::resize_file(path("sparse"), 8'000'000'000);
  EXPECT_THAT(fails("explain sparse"), HasSubstr("larger than 512 MiB"));
  EXPECT_THAT(fails("explain /dev/zero"), HasSubstr("larger than 512 MiB"));
  EXPECT_THAT(refusal_of("m { x = f32[] parameter(0) t = tuple(" + repeated(4'000'000, "x,")),
              HasSubstr("more than 4000000 names"));
  EXPECT_THAT(refusal_of("m {" + lines(400'001, [](int i) { return format("t{} = tuple()\n", i); })),
              HasSubstr("more than 400000 instructions"));
  EXPECT_THAT(refusal_of("func.func @main() { stablehlo.reduce" + repeated(200'000, " applies stablehlo.add")),
              HasSubstr("more than 400000 instructions"));
}

TEST_F(Limits, NestingAndRank) {
  for (const auto& [start, level] : {std::pair{"m { x = ", "("},
                                     {"m { x = tuple(), metadata=", "{"},
                                     {"m { ", "x = call(), to_apply={"},
                                     {"func.func @main(%x: ", "tuple<"},
                                     {"func.func @main() { ", "stablehlo.reduce({"}}) {
    EXPECT_THAT(refusal_of(start + repeated(100'000, level)), HasSubstr("nested more than 256 deep")) << start;
  }
  EXPECT_THAT(refusal_of("m { x = f32[" + repeated(64, "1,") + "1] parameter(0) }"), HasSubstr("the limit is 64"));
}

TEST_F(Limits, WhatEveryInlinedCopyLooksAtCounts) {
  const std::string type = "(" + repeated(99, "f32[],") + "f32[])", tuple = "tuple(" + repeated(99, "x,") + "x)";
  const std::string uses =
      lines(20, [&](int i) { return format("e{} = get-tuple-element({} t), index=0\n", i, type); });
  for (const std::string& body :
       {format("t = {} {}", tuple, uses), "y = negate(x), algorithm=" + std::string(2'000'000, 'a'),
        "y = negate(x), dimensions={" + repeated(100'000, "0,") + "0}"}) {
    EXPECT_THAT(refusal_of(called_often(body)), HasSubstr("with its calls inlined"));
  }
}

TEST_F(Limits, ANameIsCutAndCannotSteerTheTerminal) {
  write("p", called_often(std::string(1'000'000, 'a') + " = tanh(x)"));
  EXPECT_THAT(succeeds("explain p --target cpu --json"), HasSubstr('"' + std::string(256, 'a') + '"'));
  write("p", "module @\"a\x1b[2J\" { func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> } }");
  EXPECT_THAT(succeeds("run p"), HasSubstr("Ran a?[2J on"));
}

TEST_F(Limits, TensorsThatAreTooLarge) {
  EXPECT_THAT(refusal_of("m { x = s4[4294967296,4294967296] parameter(0) }"), HasSubstr("2^56 elements"));
  EXPECT_THAT(refusal_of("m { x = f32[1048576,1048576] parameter(0) }"), Mentions("f32[1048576,1048576]", "1 TiB"));
  EXPECT_THAT(refusal_of(R"(m { x = f32[1048576,8] parameter(0)
      square = dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}
      y = dot(square, x), lhs_contracting_dims={1}, rhs_contracting_dims={0} })"),
              Mentions("square", "1 TiB"));
  write("p", "m { x = f32[65536,65536] parameter(0) y = negate(x) }");
  succeeds("explain p");
  EXPECT_THAT(fails("run p"), Mentions("f32[65536,65536]", "memory"));
}

TEST_F(Limits, TensorFiles) {
  const auto refusal_of_header = [&](const std::string& header) {
    const std::uint64_t length = header.size();
    write("in", std::string(reinterpret_cast<const char*>(&length), sizeof length) + header);
    std::filesystem::resize_file(path("in"), 8'000'000'000);
    return fails("run job.hlo --inputs in");
  };
  EXPECT_THAT(refusal_of_header(std::string(1'000'000, '[')), HasSubstr("nested more than 16 deep"));
  EXPECT_THAT(refusal_of_header("[" + repeated(4'000'000, "0,")), HasSubstr("more than 4000000 values"));
  EXPECT_THAT(refusal_of_header(repeated(17, R"({"a":)")), HasSubstr("nested more than 16 deep"));
  EXPECT_THAT(refusal_of_header(repeated(16, "[") + repeated(16, "]")), HasSubstr("not a JSON object"));
  EXPECT_THAT(refusal_of_header("[" + repeated(20, R"([],{},"[\"[",)") + "0]"), HasSubstr("not a JSON object"));
  EXPECT_THAT(refusal_of_header("{}"), HasSubstr("belong to no tensor"));
  EXPECT_THAT(fails("run job.hlo --inputs /dev/zero"), HasSubstr("not a JSON object"));
}

TEST_F(Limits, AnOutputPastTheLimitOnFileSizeIsAnError) {
  prelude_ = "ulimit -f 8";
  EXPECT_THAT(fails("run job.hlo --output result"), Mentions("cannot write result", "too large"));
  EXPECT_FALSE(exists("result"));
}

// Work that grew with the square of these counts would not fit in the time.
TEST_F(Limits, LongAndWideProgramsArePlanned) {
  const auto layer = [](int i) {
    return format(R"(w{0} = bf16[64,64] parameter({0}) t{0} = tanh(x{1})
        y{0} = dot(t{0}, w{0}), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}} x{0} = add(x{1}, y{0}) )",
                  i + 1, i);
  };
  write("p", "m { x0 = bf16[8,64] parameter(0) " + lines(3000, layer) + "}");
  succeeds("explain p --constant 1 --constant 2");

  const auto part = [](int i) { return format("p{0} = s32[1] parameter({0})\n", i); };
  const auto name = [](int i) { return format("{}p{}", i == 0 ? "" : ",", i); };
  write("p", format("m {{ {} all = concatenate({}), dimensions={{0}} }}", lines(1201, part), lines(1201, name)));
  succeeds("explain p");
  succeeds("run p --check");
}

TEST_F(SavedPrograms, ReadTheSame) {
  for (const char* format_name : {"hlo", "mlir"}) {
    const std::string text = read_file(format("tests/programs/s8_requantize.{}", format_name));
    const auto replacing = [&](char old, const std::string& fresh) {
      return lines(static_cast<int>(text.size()), [&](int i) { return text[i] == old ? fresh : text.substr(i, 1); });
    };
    const auto plan_of = [&](const std::string& name, const std::string& contents) {
      write(name, contents);
      return succeeds(format("explain '{}' --target cpu", name));
    };
    const std::string plan = plan_of("plain", text);
    for (const std::string& saved : {replacing('\n', "\r\n"), replacing('\n', "\r"), replacing(' ', "\t"),
                                     replacing('\n', " // größer 模型 \xff\n"), "\xef\xbb\xbf/* é */" + text,
                                     text.substr(0, text.rfind('}') + 1)}) {
      EXPECT_EQ(plan_of("saved", saved), plan) << saved;
    }
    for (const char* name : {"p.hlo", "p.mlir", "p.safetensors", "模型 é (1).TXT"})
      EXPECT_EQ(plan_of(name, text), plan);
  }
}

}  // namespace
}  // namespace fusemm::cli
