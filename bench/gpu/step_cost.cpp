// Prints the launches, host waits and bytes of a step of GPT-2 124M and of ResNet-50, from a dry
// run on the stand-in for CUDA. With an argument it also lists the bytes of each op.
#include "step_cost.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>

namespace {

using namespace lockstep;

/// Follows the file that LOCKSTEP_CUDA_PROFILE names.
class Profile {
 public:
  Profile() {
    std::ofstream{path_}.flush();
    setenv("LOCKSTEP_CUDA_PROFILE", path_.c_str(), 1);
    file_.open(path_);
  }
  Profile(const Profile&) = delete;
  Profile& operator=(const Profile&) = delete;
  ~Profile() {
    std::error_code ignored;
    std::filesystem::remove(path_, ignored);
  }

  /// Each op's gigabytes since the last call.
  std::map<std::string, double> read_on() {
    synchronize("cuda:0");
    file_.clear();
    std::map<std::string, double> gigabytes;
    double bytes = 0;
    double milliseconds = 0;
    for (std::string op; std::getline(file_ >> std::ws, op, '\t') >> bytes >> milliseconds;) {
      gigabytes[op] += bytes / 1e9;
    }
    return gigabytes;
  }

 private:
  std::filesystem::path path_ =
      std::filesystem::temp_directory_path() / fmt::format("lockstep-profile-{}", getpid());
  std::ifstream file_;
};

void report(std::string_view name, Profile& profile, bool lists_ops,
            const std::function<void()>& step) {
  for (int warm_up = 0; warm_up < 3; ++warm_up) step();
  profile.read_on();
  const step_cost::Cost cost = step_cost::cost_of(step);
  const std::map<std::string, double> by_op = profile.read_on();
  double total = 0;
  for (const auto& [op, gigabytes] : by_op) total += gigabytes;
  fmt::print("{:<44}{:>9}{:>7}{:>8.1f}\n", name, cost.launches, cost.waits, total);
  for (const auto& [op, gigabytes] : by_op) {
    if (lists_ops && gigabytes >= 0.1) fmt::print("  {:<58}{:>8.1f}\n", op, gigabytes);
  }
}

void report_all(bool lists_ops) {
  Profile profile;
  fmt::print("{:<44}{:>9}{:>7}{:>8}\n", "A step in bfloat16, without cuDNN", "Launches", "Waits",
             "GB");
  const auto alone_and_wrapped = [&](const std::string& name, nn::Module& model, const auto& step) {
    report(name, profile, lists_ops, step);
    const DistributedDataParallel wrapper(model);
    report("  under DistributedDataParallel, one rank", profile, false, step);
  };

  gpt::Gpt gpt2(0, {.context = 1024, .vocabulary = 50257, .width = 768, .heads = 12, .layers = 12});
  gpt2.to("cuda:0");
  optim::AdamW adam(gpt2.parameters());
  const Tensor ids = zeros({16, 1024}, {Dtype::int64});
  alone_and_wrapped("GPT-2 124M, 16 x 1,024 tokens", gpt2,
                    [&] { step_cost::take_step(gpt2, adam, ids, ids, 1.0); });

  step_cost::ResNet50 resnet;
  resnet.to("cuda:0");
  optim::Sgd sgd(resnet.parameters(), {.momentum = 0.9});
  const Tensor images = zeros({64, 3, 224, 224});
  const Tensor labels = zeros({64}, {Dtype::int64});
  alone_and_wrapped("ResNet-50, 64 images of 224 x 224", resnet,
                    [&] { step_cost::take_step(resnet, sgd, images, labels, std::nullopt); });
}

}  // namespace

int main(int argc, char** /*argv*/) {
  setenv("LOCKSTEP_PLUGIN_PATH", HOST_PLUGINS, 1);
  cuda_host::begin_dry_run();
  try {
    report_all(argc > 1);
    return 0;
  } catch (const Error& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
