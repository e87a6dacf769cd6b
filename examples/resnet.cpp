// Fine-tunes a ResNet-18 of timm or torchvision on a folder of images:
//
//   lockstep run -n 2 resnet --model resnet18.a1_in1k/model.safetensors --data photos
#include <filesystem>

#include <lockstep/lockstep.h>

namespace {

using namespace lockstep;
namespace fs = std::filesystem;

struct Choices {
  fs::path model;
  std::int64_t width = 64;
  std::int64_t image_size = 224;
  bool no_augment = false;
};

nn::Conv2d& add_convolution(nn::Module& parent, const char* name, std::int64_t in, std::int64_t out,
                            std::int64_t kernel, std::int64_t stride) {
  return parent.add<nn::Conv2d>(name, in, out, kernel,
                                Conv2dOptions{.stride = stride, .padding = kernel / 2},
                                nn::Bias::without);
}

struct BasicBlock : nn::Module {
  BasicBlock(std::int64_t in, std::int64_t out, std::int64_t stride)
      : conv1(add_convolution(*this, "conv1", in, out, 3, stride)),
        bn1(add<nn::BatchNorm2d>("bn1", out)),
        conv2(add_convolution(*this, "conv2", out, out, 3, 1)),
        bn2(add<nn::BatchNorm2d>("bn2", out)) {
    if (stride == 1) return;
    downsample.append<nn::Conv2d>(in, out, 1, Conv2dOptions{.stride = stride}, nn::Bias::without);
    downsample.append<nn::BatchNorm2d>(out);
  }

  Tensor forward(const Tensor& x) {
    return relu(bn2.forward(conv2.forward(relu(bn1.forward(conv1.forward(x))))) +
                downsample.forward(x));
  }

  nn::Conv2d& conv1;
  nn::BatchNorm2d& bn1;
  nn::Conv2d& conv2;
  nn::BatchNorm2d& bn2;
  nn::Sequential& downsample = add<nn::Sequential>("downsample");  ///< Empty, it changes nothing.
};

struct ResNet18 : nn::Module {
  ResNet18(std::int64_t width, std::int64_t classes)
      : conv1(add_convolution(*this, "conv1", 3, width, 7, 2)),
        bn1(add<nn::BatchNorm2d>("bn1", width)) {
    for (int stage = 1; stage <= 4; ++stage) {
      const std::int64_t stride = stage == 1 ? 1 : 2;
      nn::Sequential& blocks =
          stages.emplace_back(add<nn::Sequential>("layer" + std::to_string(stage)));
      blocks.append<BasicBlock>(width, width * stride, stride);
      width *= stride;
      blocks.append<BasicBlock>(width, width, 1);
    }
    fc = &add<nn::Linear>("fc", width, classes);
  }

  Tensor forward(const Tensor& images) {
    Tensor x = max_pool2d(relu(bn1.forward(conv1.forward(images))), 3, {.stride = 2, .padding = 1});
    for (nn::Sequential& blocks : stages) x = blocks.forward(x);
    return fc->forward(adaptive_avg_pool2d(x, 1).flatten(1));
  }

  nn::Conv2d& conv1;
  nn::BatchNorm2d& bn1;
  std::vector<std::reference_wrapper<nn::Sequential>> stages;
  nn::Linear* fc;
};

/// The published classifier is for other classes, so the model keeps its own.
void load_backbone(ResNet18& model, const fs::path& path) {
  const fs::path file = fs::is_directory(path) ? path / "model.safetensors" : path;
  train::StateDict weights = load_safetensors(file);
  for (const auto& [name, array] : model.fc->state_dict()) weights["fc." + name] = array;
  try {
    model.load_state_dict(weights);
  } catch (const Error& error) {
    throw Error(file.string() + ": " + error.what());
  }
}

void train_resnet(const Choices& choices, const train::Options& options) {
  if (options.data.empty())
    throw Error("--data is needed: a folder with a subfolder for each class");
  const bool is_split =
      fs::is_directory(options.data / "train") && fs::is_directory(options.data / "val");
  const auto images = [&](const char* split, bool augments, std::vector<std::string> classes) {
    // The sizes and the filter are those with which timm evaluates resnet18.a1_in1k.
    return std::make_shared<train::ImageFolder>(
        is_split ? options.data / split : options.data,
        train::ImageOptions{.resize = choices.image_size * 100 / 95,
                            .crop = choices.image_size,
                            .random_crop = augments,
                            .random_flip = augments,
                            .interpolation = InterpolationMode::cubic,
                            .classes = std::move(classes)});
  };
  const auto training_set = images("train", !choices.no_augment, {});

  DataParallel<ResNet18> parallel(
      [&] {
        return std::make_unique<ResNet18>(choices.width, std::ssize(training_set->classes()));
      },
      options.devices, Group::world(), {.wire = options.wire, .sharding = options.sharding});
  if (!choices.model.empty()) load_backbone(parallel.module(), choices.model);
  optim::Sharded<optim::Sgd> optimizer(parallel.wrapper(), parallel.module().parameters(),
                                       {.lr = options.lr, .momentum = 0.9});

  train::Run run(options, parallel, optimizer, training_set);
  if (options.eval && is_split) {
    run.evaluate_on(images("val", false, training_set->classes()),
                    [&](const Tensor& inputs) { return parallel.forward(inputs); });
  }
  while (run.next_step()) {
    optimizer.zero_grad();
    run.backward([&](const train::Batch& batch) {
      return cross_entropy(parallel.forward(batch.inputs), batch.targets);
    });
    optimizer.step();
  }
  run.finish();
}

}  // namespace

int main(int argc, char** argv) {
  Choices choices;
  return train::run_program(
      argc, argv,
      {.description = "Trains a ResNet-18 on a folder of images with a subfolder for each class,\n"
                      "or on two such folders in it that are named train and val.",
       .defaults = {.epochs = 5, .batch_size = 32, .lr = 0.01},
       .body = [&](const auto& options) { train_resnet(choices, options); },
       .flags = {{"--model", &choices.model, "Published weights (safetensors), or their folder"},
                 {"--width", &choices.width, "The channels of the first stage"},
                 {"--image-size", &choices.image_size, "The side of the square that is cut out"},
                 {"--no-augment", &choices.no_augment, "Do not crop and flip at random"}}});
}
