#include "fusemm/files.h"

#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <filesystem>

#include "ir/dtype.h"
#include "support/files.h"
#include "support/text.h"
#include "tests/support/tensors.h"

namespace fusemm::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

class Files : public testing::Test {
 protected:
  Files() { fs::create_directory(folder_); }
  ~Files() override { fs::remove_all(folder_); }

  std::string load_error(const std::string& bytes) const {
    write_file_atomically(path_, bytes);
    return error_of([&] { load_tensors(path_); });
  }

  const fs::path folder_ = fs::temp_directory_path() / format("fusemm-files-{}", ::getpid());
  const std::string path_ = folder_ / "t.safetensors";
};

std::string file_of(const std::string& header, const std::string& data) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

TEST_F(Files, EveryTypeComesBack) {
  std::map<std::string, Tensor> tensors = {{"empty", Tensor({DType::F32, {0, 2}})}, {"\"scalar\" é", Tensor()}};
  for (const ir::TypeInfo& type : ir::kTypes) tensors[std::string(type.hlo)] = Tensor::random({type.dtype, {3, 5}}, 1);
  save_tensors(path_, tensors);
  const auto loaded = load_tensors(path_);
  ASSERT_EQ(loaded.size(), tensors.size());
  for (const auto& [name, tensor] : tensors) EXPECT_EQ(fit_tensor(loaded.at(name), tensor.type(), name), tensor);
}

TEST_F(Files, ReadsWhatOthersWriteAndReportsEveryTruncation) {
  const std::string file =
      file_of(R"({"__metadata__":{"format":"pt"},"x":{"dtype":"BF16","shape":[1],"data_offsets":[0,2]}} )", "\x80\x3f");
  write_file_atomically(path_, file);
  EXPECT_EQ(load_tensors(path_).at("x"), tensor_of({DType::BF16, {1}}, {1}));
  for (std::size_t size = 0; size < file.size(); ++size) {
    EXPECT_THAT(load_error(file.substr(0, size)), HasSubstr(path_ + ": the file is truncated"));
  }
}

TEST_F(Files, ReportsInconsistentFiles) {
  const auto error = [&](const char* dtype, const char* shape, const char* offsets) {
    return load_error(
        file_of(format(R"({{"x":{{"dtype":"{}","shape":[{}],"data_offsets":[{}]}}}})", dtype, shape, offsets), "abcd"));
  };
  EXPECT_THAT(error("U64", "2", "0,16"), HasSubstr("tensor 'x': its element type 'U64' is not supported"));
  EXPECT_THAT(error("F32", "2", "0,4"), HasSubstr("f32[2] takes 8 bytes"));
  EXPECT_THAT(error("F32", "-1", "0,4"), HasSubstr("\"shape\" must be a list of integers"));
  EXPECT_THAT(error("F32", "4294967296,4294967296", "0,0"), HasSubstr("too large"));
  EXPECT_THAT(error("U8", "2", "2,4"), HasSubstr("those before it end at 0"));
  EXPECT_THAT(error("U8", "2", "0,2"), HasSubstr("the last 2 bytes belong to no tensor"));
  EXPECT_THAT(load_error(file_of(R"({"x":1})", "")), HasSubstr("no \"dtype\""));
  EXPECT_THAT(load_error(file_of("{", "")), HasSubstr("not a JSON object"));
  EXPECT_THAT(load_error("HloModule m"), HasSubstr("not a safetensors file"));
  EXPECT_THAT(error_of([&] { load_tensors(folder_); }), HasSubstr("cannot read " + folder_.string()));
}

TEST_F(Files, APipeIsCheckedAsAFileIs) {
  const auto error = [](const std::string& size, const std::string& data) {
    const std::string file =
        file_of(format(R"({{"x":{{"dtype":"U8","shape":[{0}],"data_offsets":[0,{0}]}}}})", size), data);
    std::array<int, 2> ends{};
    EXPECT_EQ(::pipe(ends.data()), 0);
    EXPECT_EQ(::write(ends[1], file.data(), file.size()), file.size());
    ::close(ends[1]);
    std::string message = error_of([&] { load_tensors(format("/dev/fd/{}", ends[0])); });
    ::close(ends[0]);
    return message;
  };
  EXPECT_EQ(error("2", "ab"), "no error");
  EXPECT_THAT(error("2", "abc"), HasSubstr("the last bytes belong to no tensor"));
  EXPECT_THAT(error("1000000000000000", "ab"), HasSubstr("the file is truncated"));
}

TEST_F(Files, FittingNamesWhatIsWrong) {
  const Tensor codes = tensor_of({DType::S8, {2, 2}}, {-8, 7, -9, 0});
  const auto error = [&](const TensorType& type) { return error_of([&] { fit_tensor(codes, type, "arg1"); }); };
  EXPECT_EQ(error({DType::S4, {2, 2}}),
            "arg1 holds -9 at [1,0], outside the range of s4, -8 to 7; expected s4[2,2] with one code to a byte");
  EXPECT_EQ(error({DType::S8, {4}}), "arg1 has the wrong shape: it is s8[2,2], but the program expects s8[4]");
  EXPECT_THAT(error({DType::U4, {2, 2}}), testing::AllOf(HasSubstr("wrong element type"), HasSubstr("as U8")));
}

TEST_F(Files, WritingKeepsLinksAndPermissionsAndLeavesNothingElse) {
  write_file_atomically(path_, "old");
  fs::permissions(path_, fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink("t.safetensors", folder_ / "link");
  write_file_atomically(folder_ / "link", "new");
  EXPECT_EQ(read_file(path_), "new");
  EXPECT_EQ(fs::status(path_).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_THAT(error_of([&] { write_file_atomically(folder_ / "no" / "such", ""); }), HasSubstr("cannot write"));
  EXPECT_THAT(error_of([&] { write_file_atomically(folder_, ""); }), HasSubstr("cannot write"));
  EXPECT_EQ(std::distance(fs::directory_iterator(folder_), {}), 2);
}

TEST_F(Files, PipesAndDescriptorsAreNotReplaced) {
  const fs::path pipe = folder_ / "pipe";
  ASSERT_EQ(::mkfifo(pipe.c_str(), 0600), 0);
  const int reader = ::open(pipe.c_str(), O_RDONLY | O_NONBLOCK);
  write_file_atomically(pipe, "ab");
  std::string received(2, ' ');
  EXPECT_EQ(::read(reader, received.data(), 2), 2);
  EXPECT_EQ(received, "ab");
  ::close(reader);

  // As /dev/stdout is when a shell appends it to a file.
  write_file_atomically(path_, "first");
  const int redirected = ::open(path_.c_str(), O_WRONLY | O_APPEND);
  write_file_atomically(format("/dev/fd/{}", redirected), " second");
  ::close(redirected);
  EXPECT_EQ(read_file(path_), "first second");
}

}  // namespace
}  // namespace fusemm::test
