// Trains a byte-level GPT on a text file, and prints a sample: mpirun -np 2 gpt --data FILE
#include "gpt.h"

#include <clocale>
#include <cstdlib>
#include <cwctype>
#include <iostream>

namespace gpt {
namespace {

/// An untrained model writes arbitrary bytes. What is not printable UTF-8 becomes a question mark.
std::string printable(const std::string& bytes) {
  std::setlocale(LC_CTYPE, "C.UTF-8");
  std::string text;
  for (std::size_t at = 0; at < bytes.size();) {
    wchar_t character = 0;
    const int length = std::mbtowc(&character, &bytes[at], bytes.size() - at);
    const bool is_fine = length > 0 && (std::iswprint(character) != 0 || character == '\n');
    text += is_fine ? bytes.substr(at, length) : "?";
    at += is_fine ? length : 1;
  }
  return text;
}

std::string sample(Gpt& model, int length, const train::Options& options) {
  constexpr double temperature = 0.8;
  const NoGrad unrecorded;
  const Generator generator(options.seed);
  model.eval();
  Tensor ids = full({1, 1}, '\n', {Dtype::int64, options.devices[0]});
  for (int drawn = 0; drawn < length; ++drawn) {
    const Tensor logits =
        model.forward(ids.slice(1, -model.sizes.context, ids.size(1))).select(1, -1);
    // The Gumbel-max trick: the largest logit after adding Gumbel noise is a draw from the softmax.
    const Tensor noise = -log(-log(rand(logits.shape(), generator, options_like(logits))));
    ids = cat({ids, (logits / temperature + noise).argmax(1, true)}, 1);
  }
  const auto bytes = ids.to_vector<std::uint8_t>();
  return printable({bytes.begin(), bytes.end()});
}

void train_gpt(const train::Options& options) {
  DataParallel<Gpt> parallel([&] { return std::make_unique<Gpt>(options.dropout); },
                             options.devices, Group::world(),
                             {.wire = options.wire, .sharding = options.sharding});
  Gpt& model = parallel.module();
  const Tensors parameters = model.parameters();
  optim::AdamW optimizer(parameters, {.lr = options.lr, .weight_decay = 0.01});

  train::Run run(options, parallel, optimizer,
                 train::load_text(options.data, train::Split::train, model.sizes.context));
  if (options.eval) {
    run.evaluate_on(train::load_text(options.data, train::Split::test, model.sizes.context),
                    [&](const Tensor& ids) { return parallel.forward(ids); });
  }

  while (run.next_step()) {
    optimizer.zero_grad();
    run.backward([&](const train::Batch& batch) {
      return cross_entropy(parallel.forward(batch.inputs).flatten(0, 1), batch.targets.flatten());
    });
    nn::clip_grad_norm_(parameters, 1.0);
    optimizer.step();
  }
  run.finish();
  if (options.eval && Group::world().rank() == 0) std::cout << sample(model, 300, options) << '\n';
  parallel.wrapper().join();  // If the weights are sharded, rank 0 needs the others for that.
}

}  // namespace
}  // namespace gpt

int main(int argc, char** argv) {
  const lockstep::train::Options defaults{
      .data = "/usr/share/common-licenses/GPL-3", .epochs = 5, .batch_size = 12, .lr = 1e-3};
  return lockstep::train::run_program(
      argc, argv, {"Trains a byte-level GPT on a text file.", defaults, gpt::train_gpt});
}
