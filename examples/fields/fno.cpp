// A Fourier neural operator (Li et al., 2021) on a 2-D grid: lockstep run -n 2 fno --data fields.h5
#include "surrogate.h"

namespace {

using namespace lockstep;
using namespace lockstep::indexing;

/// Mixes the channels of the lowest frequencies by complex weights, and drops the other
/// frequencies.
struct SpectralConvolution : nn::Module {
  SpectralConvolution(std::int64_t width, std::int64_t mode_count)
      : modes(mode_count),
        weight(register_parameter("weight",
                                  rand({width, width, 2 * modes, modes, 2}) / (width * width))) {}

  Tensor forward(const Tensor& x) const {
    if (std::min(x.size(2), x.size(3)) < 2 * modes)
      throw Error("--modes: a grid holds half as many as its shorter side");
    // Along the height, the negative frequencies come last.
    const Tensor spectrum = rfft2(x)[{ellipsis, Slice(0, modes), Slice()}];
    const Tensor low = cat({spectrum.narrow(2, 0, modes), spectrum.narrow(2, -modes, modes)}, 2);
    // The last two dimensions choose the real or the imaginary part of each factor.
    const Tensor parts = einsum("nixyp,ioxyq->noxypq", {low, weight});
    const Tensor real = parts[{ellipsis, 0, 0}] - parts[{ellipsis, 1, 1}];
    const Tensor imaginary = parts[{ellipsis, 0, 1}] + parts[{ellipsis, 1, 0}];
    const Tensors ends = stack({real, imaginary}, -1).chunk(2, 2);
    const Tensor gap = zeros(ends[0].shape().with(2, x.size(2) - 2 * modes), options_like(ends[0]));
    return irfft2(cat({ends[0], gap, ends[1]}, 2), {.size = {x.size(2), x.size(3)}});
  }

  std::int64_t modes;
  Tensor weight;
};

struct Sizes {
  std::int64_t width = 32;
  std::int64_t modes = 12;
};

struct Fno : nn::Module {
  static constexpr std::int64_t layers = 4;

  Fno(std::int64_t in, std::int64_t out, Sizes sizes)
      : lift(add<nn::Conv2d>("lift", in, sizes.width, 1)),
        spectral(
            add<nn::ModuleList<SpectralConvolution>>("spectral", layers, sizes.width, sizes.modes)),
        local(add<nn::ModuleList<nn::Conv2d>>("local", layers, sizes.width, sizes.width, 1)) {
    project.append<nn::Conv2d>(sizes.width, 4 * sizes.width, 1);
    project.append<nn::GELU>();
    project.append<nn::Conv2d>(4 * sizes.width, out, 1);
  }

  Tensor forward(const Tensor& fields) {
    Tensor x = lift.forward(fields);
    for (std::size_t layer = 0; layer < layers; ++layer)
      x = gelu(local[layer].forward(x) + spectral[layer].forward(x));
    return project.forward(x);
  }

  nn::Conv2d& lift;
  nn::ModuleList<SpectralConvolution>& spectral;
  nn::ModuleList<nn::Conv2d>& local;
  nn::Sequential& project = add<nn::Sequential>("project");
};

}  // namespace

int main(int argc, char** argv) {
  Sizes sizes;
  return train::run_program(
      argc, argv,
      {.description = "Trains a Fourier neural operator on the arrays 'inputs' and 'targets' of an "
                      "HDF5 or npz file.",
       .defaults = {.epochs = 10, .batch_size = 16, .lr = 3e-3},
       .body =
           [&](const auto& options) {
             fields::train_surrogate<Fno>(options, {options.data, 2}, sizes);
           },
       .flags = {{"--width", &sizes.width, "The channels of each layer"},
                 {"--modes", &sizes.modes, "The frequencies that are kept along each side"}}});
}
