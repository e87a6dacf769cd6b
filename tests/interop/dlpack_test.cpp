#include <dlpack/dlpack.h>

#include <array>
#include <memory>
#include <vector>

#include <lockstep/interop/dlpack.h>

#include "support/expect.h"

namespace lockstep {
namespace {

/// Another library's tensor: the 2 x 2 transposed corner that starts at the second of six floats.
class Dlpack : public testing::Test {
 public:
  std::array<float, 6> memory{0, 1, 2, 3, 4, 5};
  std::array<std::int64_t, 2> shape{2, 2};
  std::array<std::int64_t, 2> strides{1, 3};
  int deletions = 0;
  DLManagedTensor foreign{
      .dl_tensor =
          {memory.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape.data(), strides.data(), 4},
      .manager_ctx = &deletions,
      .deleter = [](DLManagedTensor* self) { ++*static_cast<int*>(self->manager_ctx); }};
};

TEST_F(Dlpack, ImportsAViewAndDeletesItAfterTheLastUse) {
  Array row;
  {
    const Array array = from_dlpack(&foreign);
    EXPECT_EQ(array.to_vector<float>(), (std::vector<float>{1, 4, 2, 5}));
    row = array.select(0, 1);
  }
  row.fill_(9);
  EXPECT_EQ(memory, (std::array<float, 6>{0, 1, 9, 3, 4, 9}));
  EXPECT_EQ(deletions, 0);
  row = {};
  EXPECT_EQ(deletions, 1);
}

TEST_F(Dlpack, TakesWhatMayBeNull) {
  foreign.deleter = nullptr;
  foreign.dl_tensor.strides = nullptr;
  EXPECT_EQ(from_dlpack(&foreign).to_vector<float>(), (std::vector<float>{1, 2, 3, 4}));
  shape[0] = 0;
  foreign.dl_tensor.data = nullptr;
  EXPECT_EQ(from_dlpack(&foreign).shape(), (Shape{0, 2}));
  foreign.dl_tensor = {&memory[5], {kDLCPU, 0}, 0, {kDLFloat, 32, 1}};
  EXPECT_EQ(from_dlpack(&foreign).item<float>(), 5);
}

TEST_F(Dlpack, WhatIsRefusedStaysTheCallers) {
  const auto import_after = [&](const auto& change) {
    DLManagedTensor changed = foreign;
    change(changed.dl_tensor);
    return from_dlpack(&changed);
  };
  EXPECT_ERROR(from_dlpack(nullptr), "from_dlpack", "null");
  EXPECT_ERROR(import_after([](DLTensor& t) { t.dtype.lanes = 4; }), "4 lanes");
  EXPECT_ERROR(import_after([](DLTensor& t) { t.dtype.code = kDLComplex; }), "type code 5");
  EXPECT_ERROR(import_after([](DLTensor& t) { t.device.device_type = kDLMetal; }), "type 8");
  EXPECT_ERROR(import_after([](DLTensor& t) { t.ndim = 9; }), "9 dimensions");
  EXPECT_ERROR(import_after([](DLTensor& t) { t.shape = nullptr; }), "shape is null");
  EXPECT_ERROR(import_after([](DLTensor& t) { t.data = nullptr; }), "null pointer");
  EXPECT_ERROR(import_after([](DLTensor& t) { t.byte_offset = 2; }), "not aligned");
  strides = {1, -1};
  EXPECT_ERROR(from_dlpack(&foreign), "strides [1, -1]");
  strides = {INT64_MAX, 1};
  EXPECT_ERROR(from_dlpack(&foreign), "too large");
  EXPECT_EQ(deletions, 0);
}

TEST_F(Dlpack, ExportsAViewAndKeepsItsMemory) {
  const auto owner = std::make_shared<int>();
  DLManagedTensor* exported = to_dlpack(
      Array::wrap(memory.data(), {2, 3}, Dtype::float32, owner).slice(1, 1, 3).transpose(0, 1));
  const DLTensor& tensor = exported->dl_tensor;
  EXPECT_EQ(static_cast<char*>(tensor.data) + tensor.byte_offset, static_cast<void*>(&memory[1]));
  EXPECT_EQ(tensor.device.device_type, kDLCPU);
  ASSERT_EQ(tensor.ndim, 2);
  EXPECT_EQ((std::array{tensor.shape[0], tensor.shape[1]}), shape);
  EXPECT_EQ((std::array{tensor.strides[0], tensor.strides[1]}), strides);
  EXPECT_EQ(owner.use_count(), 2);
  exported->deleter(exported);
  EXPECT_EQ(owner.use_count(), 1);
  EXPECT_ERROR(to_dlpack({}), "to_dlpack", "undefined");
}

TEST_F(Dlpack, EveryDtypeHasItsCodeBothWays) {
  using enum Dtype;
  for (const auto& [dtype, code, bits] : {std::tuple{boolean, 6, 8},
                                          {uint8, 1, 8},
                                          {int32, 0, 32},
                                          {int64, 0, 64},
                                          {float16, 2, 16},
                                          {bfloat16, 4, 16},
                                          {float32, 2, 32},
                                          {float64, 2, 64}}) {
    DLManagedTensor* exported = to_dlpack(Array::full({3}, 1, dtype, "cpu:0"));
    EXPECT_EQ(exported->dl_tensor.dtype.code, code);
    EXPECT_EQ(exported->dl_tensor.dtype.bits, bits);
    const Array back = from_dlpack(exported);
    EXPECT_EQ(back.dtype(), dtype);
    EXPECT_EQ(back.to_vector<int>(), (std::vector{1, 1, 1}));
  }
}

}  // namespace
}  // namespace lockstep
