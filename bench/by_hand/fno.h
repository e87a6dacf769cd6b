// The operator of examples/fields/fno.cpp, with its Fourier transforms as products with DFT
// matrices.
#pragma once

#include <numbers>

#include <lockstep/lockstep.h>

namespace by_hand {

using namespace lockstep;

struct Complex {
  Complex transposed(int a, int b) const {
    return {real.transpose(a, b), imaginary.transpose(a, b)};
  }
  Complex permuted(const Shape& order) const {
    return {real.permute(order), imaginary.permute(order)};
  }
  Complex conjugate() const { return {real, -imaginary}; }

  Tensor real;
  Tensor imaginary;
};

inline Complex product(const Complex& a, const Complex& b) {
  return {matmul(a.real, b.real) - matmul(a.imaginary, b.imaginary),
          matmul(a.real, b.imaginary) + matmul(a.imaginary, b.real)};
}

/// [points, frequencies]
inline Complex dft_matrix(std::int64_t points, const Tensor& frequencies) {
  const Tensor turns = (arange(points).unsqueeze(1) * frequencies).to(Dtype::float64) / points;
  const Tensor angles = -2 * std::numbers::pi * turns;
  return {cos(angles).to(Dtype::float32), sin(angles).to(Dtype::float32)};
}

struct SpectralConvolution : nn::Module {
  SpectralConvolution(std::int64_t width, std::int64_t modes, std::int64_t side)
      : weight(register_parameter("weight", zeros({width, width, 2 * modes, modes, 2}))),
        along_width(dft_matrix(side, arange(modes))),
        along_height(dft_matrix(side, cat({arange(modes), arange(modes) - modes}))) {
    // Each frequency but 0 stands for its mirror image too.
    const Tensor factors = (2 - (arange(modes) == 0).to(Dtype::float32)) / (side * side);
    to_reals =
        Complex{along_width.real * factors, along_width.imaginary * factors}.transposed(0, 1);
  }

  Tensor forward(const Tensor& x) const {
    const Complex rows{matmul(x, along_width.real), matmul(x, along_width.imaginary)};
    // [width's modes, height's modes, n, channels]
    const Complex low = product(rows.transposed(2, 3), along_height).permuted({2, 3, 0, 1});
    const Complex weights =
        Complex{weight.select(4, 0), weight.select(4, 1)}.permuted({3, 2, 0, 1});
    const Complex mixed = product(low, weights).permuted({2, 3, 0, 1});
    const Complex back = product(mixed, along_height.conjugate().transposed(0, 1)).transposed(2, 3);
    return matmul(back.real, to_reals.real) + matmul(back.imaginary, to_reals.imaginary);
  }

  Tensor weight;
  Complex along_width;
  Complex along_height;
  Complex to_reals;
};

struct FnoSizes {
  std::int64_t width;
  std::int64_t modes;
  std::int64_t side;
};

struct Fno : nn::Module {
  static constexpr std::int64_t layers = 4;

  Fno(std::int64_t in, std::int64_t out, FnoSizes sizes)
      : lift(add<nn::Conv2d>("lift", in, sizes.width, 1)),
        spectral(add<nn::ModuleList<SpectralConvolution>>("spectral", layers, sizes.width,
                                                          sizes.modes, sizes.side)),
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

}  // namespace by_hand
