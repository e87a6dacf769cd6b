#include <array>

#include <lockstep/array/files/npy.h>
#include <lockstep/train/arrays.h>
#include <lockstep/train/loader.h>

#include "files/fixtures.h"
#include "files/scratch.h"
#include "sparse.h"
#include "support/expect.h"

namespace lockstep::train {
namespace {

constexpr std::array<std::int64_t, 3> second_first_second{1, 0, 1};

TEST(ArrayDataset, GathersRowsAndConvertsThem) {
  const Array inputs = Array::from_vector<double>({1, 2, 3, 4}, {2, 2}).transpose(0, 1);
  const Array targets = Array::from_vector<std::uint8_t>({7, 9}, {2});
  const auto data = make_dataset(inputs, targets);
  EXPECT_EQ(data->size(), 2);
  const Batch batch = data->batch(second_first_second);
  test::expect_array(batch.inputs, Dtype::float64, {3, 2}, {2, 4, 1, 3, 2, 4});
  test::expect_array(batch.targets, Dtype::int64, {3}, {9, 7, 9});
  EXPECT_EQ(data->batch({}).inputs.shape(), (Shape{0, 2}));

  const Batch converted =
      make_dataset(inputs, targets, {Dtype::float32, Dtype::float16})->batch({});
  EXPECT_EQ(converted.inputs.dtype(), Dtype::float32);
  EXPECT_EQ(converted.targets.dtype(), Dtype::float16);
}

TEST(ArrayDataset, MapsWhatLoadNpyReads) {
  for (const char* name : {"bool", "uint8", "float16", "int8", "uint16", "uint32", "big_endian",
                           "fortran", "version2", "version3"}) {
    SCOPED_TRACE(name);
    const auto path = test::fixture(std::string(name) + ".npy");
    const auto mapped = load_npy_dataset(path, path);
    const Array expected =
        make_dataset(load_npy(path), load_npy(path))->batch(second_first_second).inputs;
    test::expect_array(mapped->batch(second_first_second).inputs, expected.dtype(),
                       expected.shape(), expected.to_vector<double>());
    EXPECT_EQ(mapped->batch({}).inputs.shape(), expected.shape().with(0, 0));
  }
}

TEST(ArrayDataset, MapsAFileFarLargerThanMemory) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer leaves no terabyte of address space to map";
#endif
  const test::Scratch scratch;
  const std::string header = "{'descr': '|u1', 'fortran_order': False, 'shape': (250000000000, 4)}";
  const std::string start =
      std::string("\x93NUMPY\x01\0", 8) + static_cast<char>(header.size()) + '\0';
  const auto path = scratch.write("huge.npy", start + header);
  test::append_after_hole(path, 1'000'000'000'000 - 4, "\1\2\3\4");
  const auto data = load_npy_dataset(path, path);
  EXPECT_EQ(data->batch(std::array{data->size() - 1}).inputs.to_vector<int>(),
            (std::vector{1, 2, 3, 4}));
  EXPECT_EQ(Loader(data, {.batch_size = 2}).load(100'000'000'000).inputs.shape(), (Shape{2, 4}));
}

TEST(ArrayDataset, RefusesByNameAndCause) {
  const auto two_rows = test::fixture("float32.npy");
  const auto with_targets = [&](const char* name) {
    load_npy_dataset(two_rows, test::fixture(name));
  };
  EXPECT_ERROR(with_targets("int8.npy"), "float32.npy", "2 samples", "int8.npy holds 3");
  EXPECT_ERROR(with_targets("scalar.npy"), "scalar.npy", "no samples");
  EXPECT_ERROR(with_targets("empty.npy"), "empty.npy", "no samples");
  EXPECT_ERROR(with_targets("u1.idx.gz"), "u1.idx.gz", "gzipped");
  EXPECT_ERROR(make_dataset(Array::zeros({2}), {}), "targets are undefined");
  EXPECT_ERROR(make_dataset(Array::zeros({2}), Array::zeros({3})), "[2]", "[3]");

  const test::Scratch scratch;
  const auto cut = scratch.write("cut.npy", test::read_file(two_rows));
  const auto data = load_npy_dataset(cut, two_rows);
  EXPECT_ERROR(data->batch(std::array<std::int64_t, 1>{2}), "no sample 2 among 2");
  std::filesystem::resize_file(cut, std::filesystem::file_size(cut) - 1);
  EXPECT_ERROR(data->batch(second_first_second), "cut.npy", "while in use");
  EXPECT_ERROR(load_npy_dataset(cut, two_rows), "cut.npy", "cut off", "24 bytes", "23");
}

}  // namespace
}  // namespace lockstep::train
