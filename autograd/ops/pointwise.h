// Element-wise ops are rules: a functor, and a partial derivative for each operand.
#pragma once

#include <array>

#include <lockstep/autograd/ops/support.h>

namespace lockstep::detail {

/// The point at which a derivative is evaluated. Only the tensors that it reads are defined.
struct At {
  Tensor grad;
  Tensor a;
  Tensor b;
  Tensor c;
  Tensor result;
  bool may_overwrite_grad = false;
};

/// What a derivative reads, so that nothing else is saved.
enum Reads : unsigned { nothing = 0, reads_a = 1, reads_b = 2, reads_c = 4, reads_result = 8 };

struct Partial {
  unsigned reads = nothing;
  Tensor (*times_grad)(const At&) = nullptr;  ///< Null for an operand that never has a gradient.
};

inline constexpr Partial piecewise_constant{nothing,
                                            [](const At& at) { return zeros_like(at.grad); }};

struct Rule {
  const char* op;
  Functor functor;
  Partial by_a;
  Partial by_b;
  Partial by_c;
};

Tensor pointwise(const Rule&, const Tensors& operands);

/// functor(at.grad, x), or with a `parameter` too: the whole derivative of an op of one tensor,
/// where nothing is being recorded.
Tensor fused_slope(Functor, const At&, const Tensor& x, const Tensor& parameter = {});

/// For a functor that is a constant times a b c, and so is its own derivative.
template <class Product>
Tensor trilinear(const Tensor& a, const Tensor& b, const Tensor& c) {
  constexpr Partial by_a{reads_b | reads_c,
                         [](const At& at) { return trilinear<Product>(at.grad, at.b, at.c); }};
  constexpr Partial by_b{reads_a | reads_c,
                         [](const At& at) { return trilinear<Product>(at.a, at.grad, at.c); }};
  constexpr Partial by_c{reads_a | reads_b,
                         [](const At& at) { return trilinear<Product>(at.a, at.b, at.grad); }};
  return pointwise({"mul", Product{}, by_a, by_b, by_c}, {a, b, c});
}

}  // namespace lockstep::detail
