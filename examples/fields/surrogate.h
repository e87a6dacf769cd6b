// Trains a surrogate of a simulation: a model that maps one field to another.
#pragma once

#include <algorithm>

#include <lockstep/lockstep.h>

namespace fields {

using namespace lockstep;

/// The arrays "inputs" and "targets" of a file, each [samples, channels] and then a grid.
struct Data {
  Data(const std::filesystem::path& file, std::size_t grid_dims)
      : inputs(open(file, "inputs", grid_dims)), targets(open(file, "targets", grid_dims)) {}

  static StoredArray open(const std::filesystem::path& file, const char* name,
                          std::size_t grid_dims) {
    if (file.empty()) throw Error("--data is needed; examples/fields/make_fields.py makes a file");
    StoredArray array = open_array(file, name);
    if (array.shape().size() == 2 + grid_dims) return array;
    throw Error(array.origin() + ": its shape is " + to_string(array.shape()) +
                ", not samples, channels and a grid of " + std::to_string(grid_dims) +
                " dimensions");
  }

  std::int64_t channels_in() const { return inputs.shape()[1]; }
  std::int64_t channels_out() const { return targets.shape()[1]; }

  StoredArray inputs;
  StoredArray targets;
};

/// The last tenth of the samples are held out.
template <class Model>
void train_surrogate(const train::Options& options, const Data& data, const auto& sizes) {
  DataParallel<Model> parallel(
      [&] { return std::make_unique<Model>(data.channels_in(), data.channels_out(), sizes); },
      options.devices, Group::world(), {.wire = options.wire, .sharding = options.sharding});
  optim::Sharded<optim::AdamW> optimizer(parallel.wrapper(), parallel.module().parameters(),
                                         {.lr = options.lr});

  const auto all = train::make_stored_dataset({{"inputs", data.inputs}, {"targets", data.targets}},
                                              {Dtype::float32, Dtype::float32});
  const std::int64_t border = all->size() - std::max<std::int64_t>(all->size() / 10, 1);
  train::Run run(options, parallel, optimizer, train::subset(all, 0, border));
  if (options.eval) {
    run.evaluate_metrics_on(
        train::subset(all, border, all->size()), [&](const train::Batch& batch) {
          const Tensor errors = (parallel.forward(batch.inputs) - batch.targets).flatten(1);
          return train::MetricSums{
              {"loss", train::MetricSum::of(square(errors))},
              {"relative_error",
               train::MetricSum::of(errors.norm(2, 1) / batch.targets.flatten(1).norm(2, 1))}};
        });
  }

  while (run.next_step()) {
    optimizer.zero_grad();
    run.backward([&](const train::Batch& batch) {
      return mse_loss(parallel.forward(batch.inputs), batch.targets);
    });
    optimizer.step();
  }
  run.finish();
}

}  // namespace fields
