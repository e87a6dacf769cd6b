#include <cuda_host.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>

#include <lockstep/lockstep.h>

#include "files/scratch.h"
#include "step_cost.h"
#include "support/expect.h"

namespace lockstep::test {
namespace {

/// A plugin is loaded once, so each of these starts a process, which prints what "cuda" gives it.
class Loading : public testing::Test {
 protected:
  Loading() { GTEST_FLAG_SET(death_test_style, "threadsafe"); }

  static void ask_for_a_gpu(const char* variable, const std::string& value) {
    setenv(variable, value.c_str(), 1);
    std::cerr << cuda_device_count() << " GPUs; ";
    try {
      std::cerr << zeros({1}, {.device = "cuda"}).device();
    } catch (const Error& error) {
      std::cerr << error.what();
    }
  }
};

#define EXPECT_PRINTS(statement, pattern) \
  EXPECT_EXIT(((statement), std::exit(0)), testing::ExitedWithCode(0), pattern)

TEST_F(Loading, GivesEachLocalRankItsGpu) {
  EXPECT_PRINTS(ask_for_a_gpu("OMPI_COMM_WORLD_LOCAL_RANK", "1"), "2 GPUs; cuda:1");
  EXPECT_PRINTS(ask_for_a_gpu("OMPI_COMM_WORLD_LOCAL_RANK", "2"), "2 GPUs; cuda:0");
}

TEST_F(Loading, SaysWhyThereIsNoGpu) {
  EXPECT_PRINTS(ask_for_a_gpu("CUDA_HOST_DEVICES", "0"), "0 GPUs; .*'cuda'.* finds no GPU");
  EXPECT_PRINTS(ask_for_a_gpu("LOCKSTEP_PLUGIN_PATH", "/nowhere"), "0 GPUs; .*built without CUDA");
  const auto ask_a_broken_plugin = [] {
    const Scratch folder;
    folder.write("liblockstep_cuda.so", "no library");
    ask_for_a_gpu("LOCKSTEP_PLUGIN_PATH", folder.path());
  };
  EXPECT_PRINTS(ask_a_broken_plugin(), "0 GPUs; .*liblockstep_cuda.so: cannot be loaded");
}

TEST_F(Loading, WarnsAndGoesOnWithoutNvidiasLibraries) {
  const auto multiply = [] {
    const Scratch folder;
    const std::filesystem::path plugins = std::getenv("LOCKSTEP_PLUGIN_PATH");
    std::filesystem::create_symlink(plugins / "liblockstep_cuda.so",
                                    folder.path() / "liblockstep_cuda.so");
    folder.write("liblockstep_nvidia.so", "no library");
    setenv("LOCKSTEP_PLUGIN_PATH", folder.path().c_str(), 1);
    const Tensor x = ones({2, 2}, {.device = "cuda:0"});
    for (int call = 0; call < 2; ++call) std::cerr << linear(x, x, x[0]).sum().item<float>() << ';';
  };
  EXPECT_PRINTS(multiply(),
                "^[^\n]*cuDNN and cuBLASLt are not used[^\n]*cannot be loaded[^\n]*\n12;12;$");
}

TEST_F(Loading, WritesAProfileOfEachKernel) {
  const auto profile = [] {
    const Scratch folder;
    setenv("LOCKSTEP_CUDA_PROFILE", (folder.path() / "profile").c_str(), 1);
    const Tensor x = ones({100}, {.device = "cuda:0"});
    const Tensor y = x * 2;
    synchronize("cuda:0");
    std::cerr << std::ifstream(folder.path() / "profile").rdbuf();
  };
  EXPECT_PRINTS(profile(), "^[a-z_]+\t400\t[0-9.]+\nmul\t800\t[0-9.]+\n$");
}

TEST(RealPlugin, SaysThatTheDriverOrTheGpuIsMissing) {
  EXPECT_EQ(cuda_device_count(), 0);
  const bool has_driver = std::filesystem::exists("/dev/nvidiactl");
  EXPECT_ERROR(zeros({1}, {.device = "cuda"}), "Device: cannot use 'cuda'",
               has_driver ? "NVIDIA driver" : "has no NVIDIA driver");
}

TEST(HostPlugin, RefusesAGpuOrMemoryThatIsNotThere) {
  EXPECT_ERROR(zeros({1}, {.device = "cuda:2"}), "no 'cuda:2'", "cuda:1");
  EXPECT_ERROR(Array::empty({std::int64_t{1} << 45}, Dtype::float32, "cuda:0"), "out of memory");
  EXPECT_EQ(ones({3}, {.device = "cuda:0"}).sum().item<float>(), 3);
}

TEST(HostPlugin, LeavesTheProgramOnItsOwnGpu) {
  for (const int own : {0, 1}) {
    cudaSetDevice(own);
    EXPECT_EQ(ones({}, {.device = "cuda:0"}).to(Device("cuda:1")).item<float>(), 1);
    int current = -1;
    cudaGetDevice(&current);
    EXPECT_EQ(current, own);
  }
}

TEST(HostPlugin, RoundsToTf32OnlyWhenAllowed) {
  const Tensor x = full({1, 1}, 1 + 0x1p-12, {.device = "cuda:0"});
  EXPECT_GT(matmul(x, x).item<float>(), 1);
  set_tf32_allowed(true);
  EXPECT_EQ(matmul(x, x).item<float>(), 1);
  set_tf32_allowed(false);
}

struct EveryFamily : nn::Module {
  Tensor forward(const Tensor& images, const Tensor& ids) {
    const Tensor seen = max_pool2d(relu(batch_norm.forward(conv.forward(images))), 2);
    const Tensor x = norm.forward(avg_pool2d(seen, 1).flatten(2) + tokens.forward(ids));
    const Tensor mixed = scaled_dot_product_attention(x, x, x, {.is_causal = true});
    return head.forward(dropout(mixed, 0.1).flatten(1));
  }
  nn::Conv2d& conv = add<nn::Conv2d>("conv", 1, 3, 3);
  nn::BatchNorm2d& batch_norm = add<nn::BatchNorm2d>("batch_norm", 3);
  nn::Embedding& tokens = add<nn::Embedding>("tokens", 5, 4);
  nn::LayerNorm& norm = add<nn::LayerNorm>("norm", 4);
  nn::Linear& head = add<nn::Linear>("head", 12, 2);
};

TEST(HostPlugin, ATrainingStepNeitherWaitsNorAllocates) {
  const Device gpu = "cuda:1";
  EveryFamily model;
  model.to(gpu);
  optim::AdamW optimizer(model.parameters(), {.lr = 0.01});
  const auto step = [&] {
    optimizer.zero_grad();
    const Tensor logits = model.forward(randn({4, 1, 6, 6}).to(gpu), randint(0, 5, {4, 3}).to(gpu));
    const Tensor loss = cross_entropy(logits, randint(0, 2, {4}).to(gpu));
    loss.backward();
    nn::clip_grad_norm_(model.parameters(), 1);
    optimizer.step();
    return loss.detach();
  };
  for (int warm_up = 0; warm_up < 2; ++warm_up) step().item<float>();

  const std::int64_t waits = cuda_host::host_synchronizations();
  const std::size_t allocations = memory_stats(gpu).system_allocations;
  const Tensor loss = step();
  EXPECT_EQ(cuda_host::host_synchronizations(), waits);
  EXPECT_EQ(memory_stats(gpu).system_allocations, allocations);
  EXPECT_GT(loss.item<float>(), 0);
  EXPECT_GT(cuda_host::host_synchronizations(), waits);
}

TEST(HostPlugin, ANumberTakesNoLaunch) {
  const Tensor x = ones({5}, {.device = "cuda:0"});
  Tensor y;
  EXPECT_EQ(step_cost::cost_of([&] { y = clamp(x * 3 + 1, 0, 9); }).launches, 3);
  EXPECT_EQ(y.to_vector<float>(), std::vector<float>(5, 4));
}

// These have the layers of GPT-2 and of ResNet-50, and so about as many launches, at a tiny size.
TEST(HostPlugin, AStepKeepsToItsBudget) {
  const auto expect_budget = [](std::int64_t launches, const std::function<void()>& step) {
    step();
    const step_cost::Cost cost = step_cost::cost_of(step);
    EXPECT_LE(cost.launches, launches);
    EXPECT_EQ(cost.waits, 0);
    synchronize("cuda:0");
  };
  gpt::Gpt gpt2(0, {.context = 8, .vocabulary = 11, .width = 16, .heads = 2, .layers = 12});
  gpt2.to("cuda:0");
  optim::AdamW adam(gpt2.parameters());
  const Tensor ids = randint(0, 11, {2, 8});
  expect_budget(1100, [&] { step_cost::take_step(gpt2, adam, ids, ids, 1.0); });

  step_cost::ResNet50 resnet(2);
  resnet.to("cuda:0");
  optim::Sgd sgd(resnet.parameters(), {.momentum = 0.9});
  expect_budget(1600, [&] {
    step_cost::take_step(resnet, sgd, randn({2, 3, 32, 32}), arange(2), std::nullopt);
  });
}

}  // namespace
}  // namespace lockstep::test
