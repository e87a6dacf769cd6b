// An LSTM that predicts the next byte of a text: lockstep run -n 2 lstm --data book.txt
#include <lockstep/lockstep.h>

namespace {

using namespace lockstep;

constexpr std::int64_t bytes = 256;

struct Sizes {
  std::int64_t width = 256;
  std::int64_t context = 64;
};

struct ByteLstm : nn::Module {
  ByteLstm(std::int64_t width, double dropout_rate)
      : tokens(add<nn::Embedding>("tokens", bytes, width)),
        lstm(add<nn::LSTM>(
            "lstm", width, width,
            nn::RecurrentOptions{.num_layers = 2, .batch_first = true, .dropout = dropout_rate})),
        head(add<nn::Linear>("head", width, bytes)) {}

  Tensor forward(const Tensor& ids) {
    return head.forward(lstm.forward(tokens.forward(ids)).output);
  }

  nn::Embedding& tokens;
  nn::LSTM& lstm;
  nn::Linear& head;
};

void train_lstm(const Sizes& sizes, const train::Options& options) {
  DataParallel<ByteLstm> parallel(
      [&] { return std::make_unique<ByteLstm>(sizes.width, options.dropout); }, options.devices,
      Group::world(), {.wire = options.wire, .sharding = options.sharding});
  optim::Sharded<optim::RMSprop> optimizer(parallel.wrapper(), parallel.module().parameters(),
                                           {.lr = options.lr});
  train::Run run(options, parallel, optimizer,
                 train::load_text(options.data, train::Split::train, sizes.context));

  if (options.eval) {
    run.evaluate_on(train::load_text(options.data, train::Split::test, sizes.context),
                    [&](const Tensor& ids) { return parallel.forward(ids); });
  }
  // With a constant schedule, the rate halves whenever an epoch has not lowered the test loss.
  optim::ReduceLROnPlateau plateau(options.lr, {.factor = 0.5, .patience = 0});
  run.saved_state().add("plateau", plateau);
  run.after_evaluation(
      [&](const train::MetricSums& test) { plateau.step(test.at("loss").mean()); });
  if (options.schedule == train::ScheduleKind::constant) {
    run.set_schedule(optim::with_warmup([&](std::int64_t /*step*/) { return plateau.lr(); },
                                        options.warmup_steps.value_or(0)));
  }

  while (run.next_step()) {
    optimizer.zero_grad();
    run.backward([&](const train::Batch& batch) {
      return cross_entropy(parallel.forward(batch.inputs).flatten(0, 1), batch.targets.flatten());
    });
    optimizer.step();
  }
  run.finish();
}

}  // namespace

int main(int argc, char** argv) {
  Sizes sizes;
  return train::run_program(
      argc, argv,
      {.description = "Trains a two-layer LSTM on the bytes of a text.",
       .defaults = {.data = "/usr/share/common-licenses/GPL-3",
                    .epochs = 20,
                    .batch_size = 32,
                    .lr = 1e-3,
                    .schedule = train::ScheduleKind::constant},
       .body = [&](const auto& options) { train_lstm(sizes, options); },
       .flags = {{"--width", &sizes.width, "The size of the hidden state"},
                 {"--context", &sizes.context, "The number of bytes in a sample"}}});
}
