// A 3-D U-Net as a surrogate of a simulation: lockstep run -n 2 unet --data fields.h5
#include "surrogate.h"

namespace {

using namespace lockstep;

struct DoubleConvolution : nn::Sequential {
  DoubleConvolution(std::int64_t in, std::int64_t out) {
    for (const std::int64_t channels : {in, out}) {
      append<nn::Conv3d>(channels, out, 3, Conv3dOptions{.padding = 1}, nn::Bias::without);
      append<nn::GroupNorm>(4, out);
      append<nn::SiLU>();
    }
  }
};

/// Each side of the grid must divide by 4.
struct UNet : nn::Module {
  UNet(std::int64_t in, std::int64_t out, std::int64_t width)
      : head(add<nn::Conv3d>("head", width, out, 1)) {
    down.append(in, width);
    for (const std::int64_t channels : {width, 2 * width}) down.append(channels, 2 * channels);
    for (const std::int64_t channels : {2 * width, width}) {
      enlarge.append(2 * channels, channels, 2, ConvTranspose3dOptions{.stride = 2});
      up.append(2 * channels, channels);
    }
  }

  Tensor forward(const Tensor& fields) {
    Tensors skips{down[0].forward(fields)};
    skips.push_back(down[1].forward(max_pool3d(skips[0], 2)));
    Tensor x = down[2].forward(max_pool3d(skips[1], 2));
    for (std::size_t level = 0; level < up.size(); ++level) {
      x = up[level].forward(cat({enlarge[level].forward(x), skips.back()}, 1));
      skips.pop_back();
    }
    return head.forward(x);
  }

  nn::ModuleList<DoubleConvolution>& down = add<nn::ModuleList<DoubleConvolution>>("down");
  nn::ModuleList<nn::ConvTranspose3d>& enlarge =
      add<nn::ModuleList<nn::ConvTranspose3d>>("enlarge");
  nn::ModuleList<DoubleConvolution>& up = add<nn::ModuleList<DoubleConvolution>>("up");
  nn::Conv3d& head;
};

}  // namespace

int main(int argc, char** argv) {
  std::int64_t width = 16;
  return train::run_program(
      argc, argv,
      {.description =
           "Trains a 3-D U-Net on the arrays 'inputs' and 'targets' of an HDF5 or npz file.",
       .defaults = {.epochs = 10, .batch_size = 4, .lr = 2e-3},
       .body =
           [&](const auto& options) {
             fields::train_surrogate<UNet>(options, {options.data, 3}, width);
           },
       .flags = {{"--width", &width, "The channels of the finest level, a multiple of 4"}}});
}
