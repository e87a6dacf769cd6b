#include <zlib.h>

#include <lockstep/array/files/idx.h>

#include "fixtures.h"
#include "memory_file.h"
#include "scratch.h"
#include "support/expect.h"

namespace lockstep::test {
namespace {

using namespace std::string_literals;

Array load_idx_bytes(std::string_view bytes) { return load_idx(MemoryFile(bytes).path()); }

std::string gzipped(std::string_view bytes) {
  const MemoryFile file("");
  gzFile stream = gzopen(file.path().c_str(), "wb");
  gzfwrite(bytes.data(), 1, bytes.size(), stream);
  gzclose(stream);
  return read_file(file.path());
}

TEST(Idx, LoadsEveryElementType) {
  expect_counting(load_idx(fixture("u1.idx")), Dtype::uint8);
  for (const auto& [name, dtype] : {std::pair{"i1.idx", Dtype::int32},
                                    {"i2.idx", Dtype::int32},
                                    {"i4.idx", Dtype::int32},
                                    {"f4.idx", Dtype::float32},
                                    {"f8.idx", Dtype::float64}}) {
    expect_array(load_idx(fixture(name)), dtype, {2, 3}, {-2, -1, 0, 1, 2, 3});
  }
  expect_array(load_idx_bytes("\0\0\x08\x01\0\0\0\0"s), Dtype::uint8, {0}, {});
}

TEST(Idx, UnpacksGzipOfOneOrSeveralMembers) {
  expect_counting(load_idx(fixture("u1.idx.gz")), Dtype::uint8);
  const std::string plain = read_file(fixture("u1.idx"));
  expect_counting(load_idx_bytes(gzipped(plain.substr(0, 7)) + gzipped(plain.substr(7))),
                  Dtype::uint8);
}

TEST(Idx, KeepsItsDataWhileTheMemoryGrows) {
  std::string data(0x400001, '\0');
  for (std::size_t index = 0; index < data.size(); index += 4099) data[index] = 'x';
  const Array array = load_idx_bytes(gzipped("\0\0\x08\x01\0\x40\0\x01"s + data));
  EXPECT_TRUE(std::string_view(array.data<char>(), array.nbytes()) == data);
}

TEST(Idx, RefusesABrokenFile) {
  const std::string plain = read_file(fixture("u1.idx"));
  const std::string huge = "\0\0\x08\x02\x10\0\0\0\x10\0\0\0"s;
  for (const auto pack : {gzipped, +[](std::string_view bytes) { return std::string(bytes); }}) {
    EXPECT_ERROR(load_idx_bytes(pack(plain.substr(0, 16))), "cut off", "[2, 3]", "6 bytes",
                 "only 4");
    EXPECT_ERROR(load_idx_bytes(pack(plain.substr(0, 6))), "cut off", "header");
    EXPECT_ERROR(load_idx_bytes(pack(plain + "x")), "more bytes after");
    EXPECT_ERROR(load_idx_bytes(pack(huge)), "cut off", "[268435456, 268435456]");
    EXPECT_ERROR(load_idx_bytes(pack("\0\0\x0a\x01"s)), "0x0a");
    EXPECT_ERROR(load_idx_bytes(pack("<!DOCTYPE html>")), "web page");
    EXPECT_ERROR(load_idx_bytes(pack("label,pixel1")), "not an IDX file", "labe");
  }
}

TEST(Idx, RefusesDamagedGzip) {
  std::string packed = read_file(fixture("u1.idx.gz"));
  EXPECT_ERROR(load_idx_bytes(packed.substr(0, packed.size() - 1)), "cut off");
  packed[packed.size() - 8] ^= 1;  // The checksum.
  EXPECT_ERROR(load_idx_bytes(packed), "gzip data is damaged");
}

}  // namespace
}  // namespace lockstep::test
