// Discrete Fourier transforms, with the names and meanings of torch.fft.
//
// A complex tensor is a real one with a last dimension of 2, as from torch.view_as_real. That
// dimension is not counted in `dim`, so -1 is the last dimension of the complex values.
#pragma once

#include <cstdint>
#include <vector>

#include <lockstep/autograd/tensor.h>

namespace lockstep {

/// Which direction is divided by the length. With ortho, each is by its square root.
enum class FftNorm { backward, forward, ortho };

struct FftOptions {
  /// PyTorch's `n` and `s`: the signal's lengths, to which the input is cut or padded with zeros.
  /// An inverse real transform needs it to give an odd length.
  std::vector<std::int64_t> size = {};
  /// By default the last one, the last two, or for the n-dimensional transforms all of them.
  std::vector<std::int64_t> dim = {};
  FftNorm norm = FftNorm::backward;
};

// Complex to complex
Tensor fft(const args::Operand&, const FftOptions& = {});
Tensor ifft(const args::Operand&, const FftOptions& = {});
Tensor fft2(const args::Operand&, const FftOptions& = {});
Tensor ifft2(const args::Operand&, const FftOptions& = {});
Tensor fftn(const args::Operand&, const FftOptions& = {});
Tensor ifftn(const args::Operand&, const FftOptions& = {});

// Real to complex. Along the last of `dim`, only the frequencies from 0 to length / 2 are kept.
Tensor rfft(const args::Operand&, const FftOptions& = {});
Tensor rfft2(const args::Operand&, const FftOptions& = {});
Tensor rfftn(const args::Operand&, const FftOptions& = {});

// Their inverses
Tensor irfft(const args::Operand&, const FftOptions& = {});
Tensor irfft2(const args::Operand&, const FftOptions& = {});
Tensor irfftn(const args::Operand&, const FftOptions& = {});

/// Moves frequency 0 to the middle. Here `dims` counts every dimension of the tensor.
Tensor fftshift(const args::Operand&, const args::Dims& dims);
Tensor ifftshift(const args::Operand&, const args::Dims& dims);

/// The element-wise product of two complex tensors, which broadcast.
Tensor complex_mul(const args::Operand&, const Tensor&);

}  // namespace lockstep
