#include <numeric>

#include <lockstep/array/files/npy.h>

#include "fixtures.h"
#include "memory_file.h"
#include "scratch.h"
#include "support/expect.h"

namespace lockstep::test {
namespace {

Array load_fixture(const std::string& name) { return load_npy(fixture(name + ".npy")); }
Array load_npy_bytes(std::string_view bytes) { return load_npy(MemoryFile(bytes).path()); }

Array load_npy_header(const std::string& header, const std::string& data = "") {
  return load_npy_bytes(std::string("\x93NUMPY\x01\0", 8) + static_cast<char>(header.size()) +
                        '\0' + header + data);
}

Array load_shape(const std::string& shape) {
  return load_npy_header("{'descr': '<f4', 'fortran_order': False, 'shape': " + shape + "}");
}

TEST(Npy, LoadsWhatNumpyWrote) {
  for (const Dtype dtype : numpy_dtypes) expect_counting(load_fixture(python_name(dtype)), dtype);
  expect_counting(load_fixture("version2"), Dtype::float32);
  expect_counting(load_fixture("version3"), Dtype::float32);
  expect_counting(load_fixture("big_endian"), Dtype::float64);
  expect_array(load_fixture("scalar"), Dtype::float32, {}, {2.5});
  expect_array(load_fixture("empty"), Dtype::float32, {0}, {});
  expect_widened(load_fixture);
}

TEST(Npy, TurnsFortranOrderToRowMajor) {
  std::vector<double> counting(24);
  std::iota(counting.begin(), counting.end(), 0);
  const Array array = load_fixture("fortran");
  expect_array(array, Dtype::int32, {2, 3, 4}, counting);
  EXPECT_TRUE(array.is_contiguous());
}

TEST(Npy, WritesTheSameBytesAsNumpy) {
  const Scratch scratch;
  for (const std::string name :
       {"bool", "uint8", "int32", "int64", "float16", "float32", "float64", "scalar", "empty"}) {
    save_npy(scratch / name, load_fixture(name));
    EXPECT_EQ(read_file(scratch / name), read_file(fixture(name + ".npy")));
  }
}

TEST(Npy, AcceptsAnySpellingOfTheHeader) {
  expect_array(
      load_npy_header("{ \"shape\":(1L,\t2L),'descr' : 'u1',\n'fortran_order':False}", "ab"),
      Dtype::uint8, {1, 2}, {'a', 'b'});
}

TEST(Npy, RefusesOtherTypesByName) {
  EXPECT_ERROR(load_fixture("object"), "object.npy", "pickled");
  EXPECT_ERROR(load_fixture("complex"), "'<c8'", "complex numbers");
  EXPECT_ERROR(load_fixture("uint64"), "'<u8' (uint64)");
  EXPECT_ERROR(load_fixture("structured"), "structured arrays");

  const Scratch scratch;
  EXPECT_ERROR(save_npy(scratch / "out", Array::zeros({1}, Dtype::bfloat16)), "out", "bfloat16");
  EXPECT_ERROR(save_npy(scratch / "out", Array()), "undefined");
}

TEST(Npy, RefusesABrokenFile) {
  EXPECT_ERROR(load_npy_bytes("1,2,3,4\n"), "not an npy file", "1,2,3,");
  EXPECT_ERROR(load_npy_bytes("PK\x03\x04 archive"), ".npz");
  EXPECT_ERROR(load_npy_bytes("\x93NUMPY\x04\x01"), "version 4.1");
  EXPECT_ERROR(load_npy_bytes(std::string("\x93NUMPY\x02\0\xff\xff\xff\xff", 12)), "4294967295");
  EXPECT_ERROR(load_npy_header("{'descr': '<f4', 'shape': ()}"), "no 'fortran_order'");
  EXPECT_ERROR(load_npy_header("{'shape': (), 'shape': ()}"), "repeated key 'shape'");
  EXPECT_ERROR(load_shape("(-1,)"), "expected a size", "-1");
  EXPECT_ERROR(load_shape("(2 3)"), "expected a comma");
  EXPECT_ERROR(load_shape("(4294967296, 4294967296)"), "too large");
  EXPECT_ERROR(load_shape("(1000000, 1000000)"), "cut off", "4000000000000 bytes");
}

}  // namespace
}  // namespace lockstep::test
