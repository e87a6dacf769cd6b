// The U-Net of examples/fields/unet.cpp, with each op on volumes composed of ops on their planes.
#pragma once

#include <lockstep/lockstep.h>

namespace by_hand {

using namespace lockstep;

/// [n, channels, depth, height, width] as [n depth, channels, height, width].
inline Tensor planes_of(const Tensor& volumes) { return volumes.transpose(1, 2).flatten(0, 1); }

inline Tensor volumes_of(const Tensor& planes, std::int64_t count) {
  return planes.reshape({count, -1, planes.size(1), planes.size(2), planes.size(3)})
      .transpose(1, 2);
}

inline Tensor max_pool(const Tensor& x) {
  const Tensor y = volumes_of(max_pool2d(planes_of(x), 2), x.size(0));
  return maximum(y.slice(2, 0, y.size(2), 2), y.slice(2, 1, y.size(2), 2));
}

struct Convolution : nn::Conv3d {
  Convolution(std::int64_t in, std::int64_t out) : Conv3d(in, out, 3, {}, nn::Bias::without) {}

  Tensor composed(const Tensor& x) const {
    const Tensor padded = pad(x, {0, 0, 0, 0, 1, 1});
    Tensor sum;
    for (std::int64_t tap = 0; tap < 3; ++tap) {
      const Tensor planes = planes_of(padded.slice(2, tap, tap + x.size(2)));
      const Tensor term = conv2d(planes, weight.select(2, tap), {}, {.padding = 1});
      sum = tap == 0 ? term : sum + term;
    }
    return volumes_of(sum, x.size(0));
  }
};

struct Enlargement : nn::ConvTranspose3d {
  explicit Enlargement(std::int64_t out) : ConvTranspose3d(2 * out, out, 2) {}

  Tensor composed(const Tensor& x) const {
    const Tensor planes = planes_of(x);
    const auto for_tap = [&](std::int64_t tap) {
      return conv_transpose2d(planes, weight.select(2, tap), bias, {.stride = 2});
    };
    return volumes_of(stack({for_tap(0), for_tap(1)}, 1).flatten(0, 1), x.size(0));
  }
};

struct DoubleConvolution : nn::Module {
  DoubleConvolution(std::int64_t in, std::int64_t out)
      : first(add<Convolution>("0", in, out)),
        first_norm(add<nn::GroupNorm>("1", 4, out)),
        second(add<Convolution>("3", out, out)),
        second_norm(add<nn::GroupNorm>("4", 4, out)) {}

  Tensor forward(const Tensor& x) const {
    return silu(second_norm.forward(second.composed(silu(first_norm.forward(first.composed(x))))));
  }

  Convolution& first;
  nn::GroupNorm& first_norm;
  Convolution& second;
  nn::GroupNorm& second_norm;
};

struct UNet : nn::Module {
  UNet(std::int64_t in, std::int64_t out, std::int64_t width)
      : head(add<nn::Conv3d>("head", width, out, 1)) {
    down.append(in, width);
    for (const std::int64_t channels : {width, 2 * width}) down.append(channels, 2 * channels);
    for (const std::int64_t channels : {2 * width, width}) {
      enlarge.append(channels);
      up.append(2 * channels, channels);
    }
  }

  Tensor forward(const Tensor& fields) {
    Tensors skips{down[0].forward(fields)};
    skips.push_back(down[1].forward(max_pool(skips[0])));
    Tensor x = down[2].forward(max_pool(skips[1]));
    for (std::size_t level = 0; level < up.size(); ++level) {
      x = up[level].forward(cat({enlarge[level].composed(x), skips[1 - level]}, 1));
    }
    return volumes_of(conv2d(planes_of(x), head.weight.select(2, 0), head.bias), x.size(0));
  }

  nn::ModuleList<DoubleConvolution>& down = add<nn::ModuleList<DoubleConvolution>>("down");
  nn::ModuleList<Enlargement>& enlarge = add<nn::ModuleList<Enlargement>>("enlarge");
  nn::ModuleList<DoubleConvolution>& up = add<nn::ModuleList<DoubleConvolution>>("up");
  nn::Conv3d& head;
};

}  // namespace by_hand
