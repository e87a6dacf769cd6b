#include <lockstep/array/files/safetensors.h>
#include <lockstep/array/memory.h>

#include "fixtures.h"
#include "memory_file.h"
#include "scratch.h"
#include "support/expect.h"

namespace lockstep::test {
namespace {

using Metadata = std::map<std::string, std::string>;

auto load_safetensors_bytes(std::string_view bytes) {
  return load_safetensors(MemoryFile(bytes).path());
}

auto load_safetensors_header(const std::string& json, const std::string& data = "") {
  const std::uint64_t length = json.size();
  return load_safetensors_bytes(std::string(reinterpret_cast<const char*>(&length), 8) + json +
                                data);
}

std::string entry(std::string_view name, std::string_view shape, std::string_view offsets) {
  return fmt::format(R"("{}":{{"dtype":"U8","shape":{},"data_offsets":{}}})", name, shape, offsets);
}

TEST(Safetensors, LoadsWhatTheReferenceWrote) {
  const auto arrays = load_safetensors(fixture("native.safetensors"));
  for (const Dtype dtype : numpy_dtypes) expect_counting(arrays.at(python_name(dtype)), dtype);
  expect_counting(arrays.at("bfloat16"), Dtype::bfloat16);
  expect_array(arrays.at("scalar"), Dtype::float32, {}, {2.5});
  expect_array(arrays.at("empty"), Dtype::float32, {0, 3}, {});
  expect_array(arrays.at("é \"\n"), Dtype::float32, {1}, {1});
  EXPECT_EQ(arrays.size(), 11);
  EXPECT_EQ(load_safetensors_metadata(fixture("native.safetensors")), (Metadata{{"format", "pt"}}));
}

TEST(Safetensors, WidensIntegersAndRefusesOtherTypesByName) {
  const auto arrays = load_safetensors(fixture("widened.safetensors"));
  expect_widened([&](const std::string& name) { return arrays.at(name); });
  EXPECT_ERROR(load_safetensors(fixture("float8.safetensors")), "float8.safetensors", "'weight'",
               "F8_E4M3");
}

TEST(Safetensors, WritesTheSameBytesAsTheReference) {
  const Scratch scratch;
  const auto reference = fixture("native.safetensors");
  save_safetensors(scratch / "ours", load_safetensors(reference), {{"format", "pt"}});
  EXPECT_EQ(read_file(scratch / "ours"), read_file(reference));
  save_safetensors(scratch / "by default", load_safetensors(reference));
  EXPECT_EQ(read_file(scratch / "by default"), read_file(reference));
}

TEST(Safetensors, SavesStridedAndTiedArrays) {
  const Scratch scratch;
  const Array base = Array::from_vector<float>({0, 1, 2, 3, 4, 5}, {2, 3});
  save_safetensors(scratch / "views", {{"base", base},
                                       {"tied", base},
                                       {"turned", base.transpose(0, 1)},
                                       {"row", base.select(0, 1)},
                                       {"spread", base.slice(1, 2, 3).expand({2, 2})}});
  const auto arrays = load_safetensors(scratch / "views");
  expect_counting(arrays.at("base"), Dtype::float32);
  expect_counting(arrays.at("tied"), Dtype::float32);
  expect_array(arrays.at("turned"), Dtype::float32, {3, 2}, {0, 3, 1, 4, 2, 5});
  expect_array(arrays.at("row"), Dtype::float32, {3}, {3, 4, 5});
  expect_array(arrays.at("spread"), Dtype::float32, {2, 2}, {2, 2, 5, 5});
}

TEST(Safetensors, AcceptsWhatOtherWritersMayDo) {
  const auto arrays = load_safetensors_header(
      R"({"late": {"data_offsets": [1, 5], "shape": [], "dtype": "I32", "more": {"shape": [-1]}},
          "__metadata__": null,
          "early": {"dtype": "BOOL", "shape": [1], "data_offsets": [0, 1]}}   )",
      std::string("\x07\x01\x01\0\0", 5));
  expect_array(arrays.at("late"), Dtype::int32, {}, {257});
  EXPECT_EQ(*arrays.at("early").data<std::uint8_t>(), 1);
  EXPECT_TRUE(load_safetensors_header("{}").empty());
}

TEST(Safetensors, RefusesABrokenHeader) {
  EXPECT_ERROR(load_safetensors_header("{\"a\":"), "not valid JSON");
  EXPECT_ERROR(load_safetensors_header(std::string(100'000, '[')), "not a JSON object");
  EXPECT_ERROR(load_safetensors_header(R"({"a":1})"), "'a' is not a JSON object");
  EXPECT_ERROR(load_safetensors_header(R"({"a":{"dtype":"U8","shape":[]}})"),
               "'a' has no 'data_offsets'");
  EXPECT_ERROR(load_safetensors_header(R"({"a":{"shape":[],"shape":[]}})"),
               "'a' has 'shape' twice");
  EXPECT_ERROR(load_safetensors_header(R"({"__metadata__":{"epoch":1}})"), "'epoch'",
               "not a string");
  for (const char* shape : {"[-1]", "[1.0]", "[[1]]", "1", "null", "[99999999999999999999]"}) {
    EXPECT_ERROR(load_safetensors_header("{" + entry("a", shape, "[0,1]") + "}", "x"),
                 "invalid 'shape'");
  }
  for (const char* offsets : {"[1,0]", "[0]", "[0,1,1]", "[-1,0]"}) {
    EXPECT_ERROR(load_safetensors_header("{" + entry("a", "[1]", offsets) + "}", "x"),
                 "'data_offsets'");
  }
}

TEST(Safetensors, LimitsTheNestingOfFieldsThatItSkips) {
  const auto load_nested = [](std::size_t depth) {
    return load_safetensors_header(
        R"({"a":{"dtype":"U8","shape":[0],"data_offsets":[0,0],"more":)" +
        std::string(depth - 2, '[') + std::string(depth - 2, ']') + "}}");
  };
  EXPECT_EQ(load_nested(64).size(), 1);
  EXPECT_ERROR(load_nested(65), "deeper than 64");
}

TEST(Safetensors, RefusesDataThatDoesNotFitTheHeader) {
  const std::string first = "{" + entry("a", "[2]", "[0,2]");
  EXPECT_ERROR(load_safetensors_header(first + "}", "x"), "cut off", "2 bytes", "only 1");
  EXPECT_ERROR(load_safetensors_header(first + "}", "xyz"), "1 more bytes");
  EXPECT_ERROR(load_safetensors_header(first + "," + entry("a", "[1]", "[2,3]") + "}", "xyz"),
               "'a' twice");
  EXPECT_ERROR(load_safetensors_header(first + "," + entry("b", "[1]", "[3,4]") + "}", "wxyz"),
               "'b'", "hole");
  EXPECT_ERROR(load_safetensors_header(first + "," + entry("b", "[2]", "[1,3]") + "}", "xyz"),
               "overlap");
  EXPECT_ERROR(load_safetensors_header("{" + entry("a", "[3]", "[0,2]") + "}", "xy"), "[3]",
               "span 2");
}

TEST(Safetensors, RefusesHugeSizesBeforeAllocating) {
  reset_peak_memory();
  const std::size_t before = memory_stats().peak_bytes;
  EXPECT_ERROR(load_safetensors_header("{" + entry("a", "[1000000000]", "[0,1000000000]") + "}"),
               "cut off");
  EXPECT_ERROR(
      load_safetensors_header("{" + entry("a", "[0,4294967296,4294967296]", "[0,0]") + "}"),
      "too large");
  EXPECT_ERROR(load_safetensors_header("{" + entry("a", "[1,1,1,1,1,1,1,1,1]", "[0,1]") + "}"),
               "8 dimensions");
  EXPECT_ERROR(load_safetensors_bytes(std::string(8, '\xff')), "not a safetensors file");
  EXPECT_EQ(memory_stats().peak_bytes, before);
}

TEST(Safetensors, SaysWhatWasPassedInstead) {
  const Scratch scratch;
  EXPECT_ERROR(load_safetensors(scratch / "absent"), "absent", "No such file");
  EXPECT_ERROR(load_safetensors(scratch.path()), "folder");
  EXPECT_ERROR(load_safetensors(fixture("float32.npy")), "float32.npy", "an npy file");
  EXPECT_ERROR(load_safetensors_bytes(""), "empty");
  EXPECT_ERROR(load_safetensors_bytes("version https://git-lfs"), "Git LFS pointer");
  EXPECT_ERROR(load_safetensors_bytes("PK\x03\x04 archive"), "zip archive");
}

TEST(Safetensors, RefusesToSaveWhatTheFormatCannotHold) {
  const Scratch scratch;
  const Array one = Array::zeros({1});
  EXPECT_ERROR(save_safetensors(scratch / "out", {{"__metadata__", one}}), "out", "reserves");
  EXPECT_ERROR(save_safetensors(scratch / "out", {{"a", Array()}}), "'a' is undefined");
  EXPECT_ERROR(save_safetensors(scratch / "out", {{"\xff", one}}), "\\xff", "UTF-8");
  EXPECT_TRUE(std::filesystem::is_empty(scratch.path()));
}

}  // namespace
}  // namespace lockstep::test
