// Trains the example's GPT at a chosen size and precision, for timing:
//   gpt_bench gpt-124m bfloat16 --device cuda --report FILE
#include <iostream>
#include <map>
#include <string_view>

#include "gpt.h"

namespace {

using namespace lockstep;

struct Workload {
  gpt::Sizes sizes;
  std::int64_t batch_size;
  double lr;
};

enum class Precision { float32, tf32, bfloat16 };

/// As in peer/workloads.py. The large sizes are GPT-2's, with the vocabulary padded to a multiple
/// of 64. The text is still read as bytes.
const std::map<std::string_view, Workload> workloads{
    {"gpt", {{}, 12, 1e-3}},
    {"gpt-124m",
     {{.context = 1024, .vocabulary = 50304, .width = 768, .heads = 12, .layers = 12}, 8, 3e-4}}};

const std::map<std::string_view, Precision> precisions{
    {"float32", Precision::float32}, {"tf32", Precision::tf32}, {"bfloat16", Precision::bfloat16}};

void train_gpt(const gpt::Sizes& sizes, Precision precision, const train::Options& options) {
  set_tf32_allowed(precision == Precision::tf32);
  DataParallel<gpt::Gpt> parallel(
      [&] { return std::make_unique<gpt::Gpt>(options.dropout, sizes); }, options.devices);
  gpt::Gpt& model = parallel.module();
  const Tensors parameters = model.parameters();
  optim::AdamW optimizer(parameters, {.lr = options.lr, .weight_decay = 0.01});
  train::Run run(options, parallel, optimizer,
                 train::load_text(options.data, train::Split::train, sizes.context));

  while (run.next_step()) {
    optimizer.zero_grad();
    run.backward([&](const train::Batch& batch) {
      const Autocast autocast(precision == Precision::bfloat16);
      return cross_entropy(parallel.forward(batch.inputs).flatten(0, 1), batch.targets.flatten());
    });
    nn::clip_grad_norm_(parameters, 1.0);
    optimizer.step();
  }
  run.finish();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3 || !workloads.contains(argv[1]) || !precisions.contains(argv[2])) {
    std::cerr << "Usage: gpt_bench gpt|gpt-124m float32|tf32|bfloat16 [FLAGS OF gpt...]\n";
    return 2;
  }
  const Workload& workload = workloads.at(argv[1]);
  const Precision precision = precisions.at(argv[2]);
  const train::Options defaults{.data = "/usr/share/common-licenses/GPL-3",
                                .steps = 30,
                                .batch_size = workload.batch_size,
                                .lr = workload.lr};
  const auto body = [&](const train::Options& options) {
    train_gpt(workload.sizes, precision, options);
  };
  argv[2] = argv[0];
  return train::run_program(argc - 2, argv + 2, {"Times a GPT.", defaults, body});
}
