// Models for bench/speed to time, which use none of the ops that were made for them. Their
// parameters have the names of the examples', so they have the same twins in bench/peer.
//   by_hand --model lstm --data FILE --steps 20 --report FILE
#include <numbers>

#include "fields/surrogate.h"
#include "fno.h"
#include "unet.h"

namespace by_hand {
namespace {

struct Sizes {
  std::int64_t width = 32;
  std::int64_t modes = 12;
  std::int64_t context = 64;
};

/// Two layers, which take one step of one layer at a time.
struct ByteLstm : nn::Module {
  explicit ByteLstm(std::int64_t width)
      : tokens(add<nn::Embedding>("tokens", 256, width)),
        weights(add<nn::LSTM>("lstm", width, width, nn::RecurrentOptions{.num_layers = 2})
                    .parameters()),
        head(add<nn::Linear>("head", width, 256)) {}

  Tensor forward(const Tensor& ids) {
    Tensor sequence = tokens.forward(ids);
    for (std::size_t first = 0; first < weights.size(); first += 4) {
      Tensor hidden = zeros({ids.size(0), sequence.size(2)});
      Tensor memory = hidden;
      Tensors outputs;
      for (std::int64_t step = 0; step < ids.size(1); ++step) {
        const Tensor terms = linear(sequence.select(1, step), weights[first], weights[first + 2]) +
                             linear(hidden, weights[first + 1], weights[first + 3]);
        const Tensors gates = terms.split(hidden.size(1), 1);
        memory = sigmoid(gates[1]) * memory + sigmoid(gates[0]) * tanh(gates[2]);
        hidden = sigmoid(gates[3]) * tanh(memory);
        outputs.push_back(hidden);
      }
      sequence = stack(outputs, 1);
    }
    return head.forward(sequence).flatten(0, 1);
  }

  nn::Embedding& tokens;
  Tensors weights;
  nn::Linear& head;
};

/// The Laplacian of a network u(x, y), in float64.
struct Laplacian : nn::Module {
  explicit Laplacian(std::int64_t width) {
    for (const std::int64_t in : {std::int64_t{2}, width, width, width}) {
      u.append<nn::Linear>(in, width);
      u.append<nn::Tanh>();
    }
    u.append<nn::Linear>(width, 1);
    to(Dtype::float64);
  }

  Tensor forward(const Tensor& points) {
    const Tensor x = points.detach().requires_grad_();
    const auto derivatives = [&](const Tensor& y) {
      return grad({y.sum()}, {x}, {.create_graph = true})[0];
    };
    const Tensor slopes = derivatives(u.forward(x));
    return derivatives(slopes.select(1, 0)).select(1, 0) +
           derivatives(slopes.select(1, 1)).select(1, 1);
  }

  nn::Sequential& u = add<nn::Sequential>("u");
};

/// Points that cover a square evenly, and the source term of Poisson's equation at each.
std::shared_ptr<train::Dataset> poisson_points() {
  const Tensor turns = arange(1 << 16).unsqueeze(1) *
                       tensor({std::numbers::sqrt2, std::numbers::sqrt3}, {2}, {Dtype::float64});
  const Tensor points = turns - floor(turns);
  const Tensor waves = sin(std::numbers::pi * points);
  return train::make_dataset(points, waves.select(1, 0) * waves.select(1, 1),
                             {Dtype::float64, Dtype::float64});
}

template <class Optimizer>
void fit(auto model, const train::Options& options, std::shared_ptr<train::Dataset> data,
         auto loss) {
  DistributedDataParallel ddp(*model);
  optim::Sharded<Optimizer> optimizer(ddp, model->parameters(), {.lr = options.lr});
  train::Run run(options, *model, ddp, optimizer, std::move(data));
  while (run.next_step()) {
    optimizer.zero_grad();
    run.backward([&](const train::Batch& batch) {
      return loss(model->forward(batch.inputs), batch.targets.flatten());
    });
    optimizer.step();
  }
  run.finish();
}

void train_model(const std::string& name, const Sizes& sizes, const train::Options& options) {
  if (name == "unet") {
    fields::train_surrogate<UNet>(options, {options.data, 3}, sizes.width);
  } else if (name == "fno") {
    const fields::Data data(options.data, 2);
    fields::train_surrogate<Fno>(options, data,
                                 FnoSizes{sizes.width, sizes.modes, data.inputs.shape()[2]});
  } else if (name == "lstm") {
    fit<optim::RMSprop>(
        std::make_unique<ByteLstm>(sizes.width), options,
        train::load_text(options.data, train::Split::train, sizes.context),
        [](const Tensor& logits, const Tensor& next) { return cross_entropy(logits, next); });
  } else if (name == "poisson") {
    fit<optim::AdamW>(
        std::make_unique<Laplacian>(sizes.width), options, poisson_points(),
        [](const Tensor& found, const Tensor& source) { return mse_loss(found, source); });
  } else {
    throw Error("--model: '" + name + "' is not unet, fno, lstm or poisson");
  }
}

}  // namespace
}  // namespace by_hand

int main(int argc, char** argv) {
  std::string name;
  by_hand::Sizes sizes;
  return lockstep::train::run_program(
      argc, argv,
      {.description = "Times a model that is composed of plain ops.",
       .body = [&](const auto& options) { by_hand::train_model(name, sizes, options); },
       .flags = {{"--model", &name, "unet, fno, lstm or poisson"},
                 {"--width", &sizes.width, "The channels or features of a layer"},
                 {"--modes", &sizes.modes, "The frequencies that fno keeps along each side"},
                 {"--context", &sizes.context, "The number of bytes in a sample of lstm"}}});
}
