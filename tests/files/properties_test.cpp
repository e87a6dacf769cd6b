#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <functional>

#include <lockstep/array/files/idx.h>
#include <lockstep/array/files/npy.h>
#include <lockstep/array/files/safetensors.h>

#include "fixtures.h"
#include "memory_file.h"
#include "scratch.h"
#include "support/expect.h"

namespace lockstep::test {
namespace {

// A fixed seed, so that a failure in CI can be repeated. Set RC_PARAMS to try others.
[[maybe_unused]] const int seeded = setenv("RC_PARAMS", "seed=1", /*replace=*/0);

template <class T>
T any_below(T limit) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange<T>(0, limit));
}

/// Any bits, so NaNs too, in a view that is often not contiguous.
Array any_array(Dtype dtype) {
  Shape shape;
  for (int dims = any_below(5); dims > 0; --dims) shape.push_back(any_below(4));
  const Array array = Array::empty(shape, dtype);
  std::generate_n(array.data<std::uint8_t>(), array.nbytes(),
                  [&] { return any_below(dtype == Dtype::boolean ? 2 : 256); });
  return shape.empty() ? array : array.transpose(0, any_below(array.dim()));
}

std::string describe(const Array& array) {
  const Array packed = array.contiguous();
  return to_string(array.dtype()) + to_string(array.shape()) +
         std::string(packed.data<char>(), packed.data<char>() + packed.nbytes());
}

std::string any_text() {
  std::string text;
  for (int length = any_below(6); length > 0; --length) text += static_cast<char>(any_below(128));
  return text;
}

struct Sample {
  std::string fixture_name;
  std::function<void(const std::filesystem::path&)> load;
};

std::vector<Sample> samples() {
  return {{"native.safetensors", load_safetensors},
          {"widened.safetensors", load_safetensors},
          {"fortran.npy", load_npy},
          {"version3.npy", load_npy},
          {"i2.idx", load_idx},
          {"u1.idx.gz", load_idx}};
}

RC_GTEST_PROP(FileProperties, NpyGivesBackTheSameBits, ()) {
  const Scratch scratch;
  const Array array = any_array(numpy_dtypes[any_below(numpy_dtypes.size())]);
  save_npy(scratch / "file", array);
  RC_ASSERT(describe(load_npy(scratch / "file")) == describe(array));
}

RC_GTEST_PROP(FileProperties, SafetensorsGivesBackTheSameBitsAndText, ()) {
  const Scratch scratch;
  std::map<std::string, Array> arrays;
  std::map<std::string, std::string> metadata;
  for (int count = any_below(5); count > 0; --count) {
    arrays[any_text()] = any_array(static_cast<Dtype>(any_below(8)));
    metadata[any_text()] = any_text();
  }
  save_safetensors(scratch / "file", arrays, metadata);
  const auto loaded = load_safetensors(scratch / "file");
  RC_ASSERT(loaded.size() == arrays.size());
  for (const auto& pair : arrays) {
    RC_ASSERT(describe(loaded.at(pair.first)) == describe(pair.second));
  }
  RC_ASSERT(load_safetensors_metadata(scratch / "file") == metadata);
}

TEST(FileProperties, EveryTruncationIsRefusedByName) {
  for (const Sample& sample : samples()) {
    const std::string whole = read_file(fixture(sample.fixture_name));
    for (std::size_t length = 0; length < whole.size(); ++length) {
      const MemoryFile file(whole.substr(0, length));
      EXPECT_ERROR(sample.load(file.path()), file.path().string(), length > 0 ? "cut off" : "empty")
          << sample.fixture_name << " cut to " << length;
    }
  }
}

RC_GTEST_PROP(FileProperties, AMutatedFileLoadsOrIsRefusedByName, ()) {
  for (const Sample& sample : samples()) {
    const std::string whole = read_file(fixture(sample.fixture_name));
    for (int trial = 0; trial < 5; ++trial) {
      std::string bytes = whole;
      for (int edits = 1 + any_below(3); edits > 0; --edits) {
        bytes.replace(any_below(bytes.size()), any_below(3), any_below(3),
                      static_cast<char>(any_below(256)));
      }
      const MemoryFile file(bytes);
      try {
        sample.load(file.path());
      } catch (const Error& error) {
        RC_ASSERT(std::string(error.what()).starts_with(file.path().string() + ": "));
      }
    }
  }
}

}  // namespace
}  // namespace lockstep::test
