#include <array>

#include <lockstep/array/files/npy.h>
#include <lockstep/array/files/safetensors.h>
#include <lockstep/train/loader.h>
#include <lockstep/train/text.h>

#include "files/scratch.h"
#include "sparse.h"
#include "support/expect.h"

namespace lockstep::train {
namespace {

TEST(Text, HoldsOutTheLastTenthOfItsWindows) {
  std::string bytes;
  for (int byte = 255; bytes.size() < 20 * 3 + 2; --byte) bytes += static_cast<char>(byte);
  const test::Scratch scratch;
  const auto file = scratch.write("text", bytes);
  const auto training = load_text(file, Split::train, 3);
  const auto held_out = load_text(file, Split::test, 3);
  EXPECT_EQ(training->size(), 18);
  EXPECT_EQ(held_out->size(), 2);

  const Batch batch = training->batch(std::array<std::int64_t, 2>{17, 0});
  EXPECT_EQ(batch.inputs.to_vector<int>(), (std::vector{204, 203, 202, 255, 254, 253}));
  EXPECT_EQ(batch.targets.to_vector<int>(), (std::vector{203, 202, 201, 254, 253, 252}));
  EXPECT_EQ(held_out->batch(std::array<std::int64_t, 1>{0}).inputs.to_vector<int>(),
            (std::vector{201, 200, 199}));
  EXPECT_EQ(training->batch({}).targets.shape(), (Shape{0, 3}));
}

TEST(Text, RefusesWhatCannotBeTrainedOn) {
  const test::Scratch scratch;
  EXPECT_ERROR(load_text(scratch.write("short", "abcdef"), Split::train, 3), "short", "6 bytes",
               "7");
  EXPECT_ERROR(load_text(scratch.write("packed", "\x1f\x8b......"), Split::train, 3), "gzipped");
  EXPECT_ERROR(load_text(scratch / "absent", Split::train, 3), "absent");
}

TEST(Text, RefusesOtherFormatsButNoTextThatResemblesThem) {
  const test::Scratch scratch;
  const auto load = [&](const std::string& start) {
    return load_text(scratch.write("corpus.txt", start + std::string(600, ' ')), Split::train, 3);
  };
  save_npy(scratch / "ids", Array::zeros({9}, Dtype::uint8));
  EXPECT_ERROR(load(test::read_file(scratch / "ids")), "corpus.txt", "an npy file, not text");
  save_safetensors(scratch / "weights", {{"a", Array::zeros({9})}});
  EXPECT_ERROR(load(test::read_file(scratch / "weights")), "safetensors");
  EXPECT_ERROR(load("PK\x03\x04"), "zip archive");
  EXPECT_ERROR(load("BZh91AY&SY"), "bzip2");
  EXPECT_ERROR(load(std::string(257, '\0') + "ustar" + '\0'), "tar archive");
  EXPECT_ERROR(load("version https://git-lfs.github.com/spec/v1"), "Git LFS");
  for (const char* start : {"PK is", "verse one", "<!DOCTYPE html>", "PAR1 is", "\xEF\xBB\xBFé"}) {
    EXPECT_GT(load(start)->size(), 0) << start;
  }
}

template <class Id>
std::string bare_ids(const std::vector<Id>& ids) {
  return {reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(Id)};
}

TEST(Tokens, AreTheSameInEveryKindOfFile) {
  // The first id has the bytes "<!", as a web page does.
  const std::vector<std::uint16_t> ids{8508, 65535, 2, 3, 40000, 5, 6, 7};
  const std::vector<std::uint32_t> wide(ids.begin(), ids.end());
  const test::Scratch scratch;
  save_npy(scratch / "ids.npy", Array::from_vector(ids, {8}));
  save_npy(scratch / "row", Array::from_vector(wide, {1, 8}));
  const std::vector<std::pair<std::filesystem::path, TokenOptions>> files{
      {scratch.write("16.bin", bare_ids(ids)), {.bits = 16, .vocabulary = 65536}},
      {scratch.write("32.bin", bare_ids(wide)), {.bits = 32}},
      {scratch / "ids.npy", {}},
      {scratch / "row", {.bits = 16}}};
  for (const auto& [file, options] : files) {
    SCOPED_TRACE(file);
    const auto training = load_tokens(file, Split::train, 2, options);
    EXPECT_EQ(training->size(), 2);
    const Batch batch = training->batch(std::array<std::int64_t, 2>{1, 0});
    EXPECT_EQ(batch.inputs.dtype(), Dtype::int64);
    EXPECT_TRUE(Array(batch.inputs).is_contiguous());
    EXPECT_EQ(batch.inputs.to_vector<int>(), (std::vector{2, 3, 8508, 65535}));
    EXPECT_EQ(batch.targets.to_vector<int>(), (std::vector{3, 40000, 65535, 2}));
    const auto held_out = load_tokens(file, Split::test, 2, options);
    EXPECT_EQ(held_out->batch(std::array<std::int64_t, 1>{0}).targets.to_vector<int>(),
              (std::vector{5, 6}));
  }
}

TEST(Tokens, AFileMayBeFarLargerThanMemory) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer leaves no terabyte of address space to map";
#endif
  const test::Scratch scratch;
  const auto file = scratch.write("huge", bare_ids<std::uint16_t>({1}));
  test::append_after_hole(file, 1'000'000'000'000 - 4, bare_ids<std::uint16_t>({8, 9}));
  const auto held_out = load_tokens(file, Split::test, 4, {.bits = 16});
  EXPECT_EQ(held_out->size(), 12'500'000'000);
  EXPECT_EQ(held_out->batch(std::array{held_out->size() - 1}).targets.to_vector<int>(),
            (std::vector{0, 0, 8, 9}));
  Loader loader(load_text(file, Split::train, 4), {.batch_size = 3});
  EXPECT_EQ(loader.load(70'000'000'000).inputs.shape(), (Shape{3, 4}));
}

TEST(Tokens, BadFilesAreRefusedByNameAndCause) {
  const test::Scratch scratch;
  const auto load = [&](const char* name, TokenOptions options = {}) {
    return load_tokens(scratch / name, Split::train, 2, options)
        ->batch(std::array<std::int64_t, 1>{0});
  };
  scratch.write("ids", bare_ids<std::uint16_t>({1, 2, 300, 4, 5}));
  EXPECT_ERROR(load("ids"), "ids: ", "16 or 32");
  EXPECT_ERROR(load("ids", {.bits = 8}), "not 8");
  EXPECT_ERROR(load("ids", {.bits = 32}), "ids: ", "10 bytes", "32-bit", "cut off");
  EXPECT_ERROR(load("ids", {.bits = 16, .vocabulary = 300}), "ids: token 2 has the id 300", "299");
  scratch.write("page", "<!DOCTYPE html>\n");
  EXPECT_ERROR(load("page", {.bits = 16}), "page: ", "web page");
  scratch.write("false.npy", "0123456789");
  EXPECT_ERROR(load("false.npy", {.bits = 16}), "false.npy", "not an npy file");

  const auto load_array = [&](const Array& array) {
    save_npy(scratch / "ids.npy", array);
    load("ids.npy");
  };
  EXPECT_ERROR(load_array(Array::zeros({9})), "ids.npy", "float32 [9]");
  EXPECT_ERROR(load_array(Array::zeros({3, 3}, Dtype::int32)), "ids.npy", "[3, 3]");
  EXPECT_ERROR(load_array(Array::zeros({0}, Dtype::int32)), "ids.npy", "0 tokens", "need 5");
  EXPECT_ERROR(load_array(Array::full({9}, -100, Dtype::int32)), "ids.npy", "-100", "negative");
}

}  // namespace
}  // namespace lockstep::train
