// The functions and methods of tensors.
#include "ops.h"

namespace lockstep::opinfo {
namespace {

#define UNARY(name) OP(#name, name(a.input()))
#define BINARY(name) OP(#name, name(a.input(), a["other"].tensor()))
#define WITH_NUMBER_TOO(name)                                             \
  OP(#name, a["other"].is_tensor() ? name(a.input(), a["other"].tensor()) \
                                   : name(a.input(), a["other"].number()))

template <class Operator>
Results infix(const Arg& a) {
  const Arg left = a["input"];
  const Arg right = a["other"];
  if (left.is_tensor() && right.is_tensor()) return Operator()(left.tensor(), right.tensor());
  if (left.is_tensor()) return Operator()(left.tensor(), right.number());
  if constexpr (std::is_invocable_v<Operator, args::Number, Tensor>) {
    return Operator()(left.number(), right.tensor());
  }
  throw Inexpressible("input as a number");
}

Op reduction(Tensor (Tensor::*whole)() const,
             Tensor (Tensor::*partial)(const args::Dims&, bool) const) {
  return [=](const Arg& a) {
    const Tensor x = a["input"];
    if (a["dim"].given()) return (x.*partial)(a["dim"].shape(), a["keepdim"].flag());
    need(!a["keepdim"].flag(), "keepdim without dim");
    return (x.*whole)();
  };
}

Op place(Tensor (Tensor::*whole)() const, Tensor (Tensor::*partial)(int, bool) const) {
  return [=](const Arg& a) {
    const Tensor x = a["input"];
    if (a["dim"].given()) return (x.*partial)(a["dim"].dim(), a["keepdim"].flag());
    need(!a["keepdim"].flag(), "keepdim without dim");
    return (x.*whole)();
  };
}

Results variance(const Arg& a, bool as_deviation) {
  const Tensor x = a["input"];
  const double correction = a["correction"].maybe_real().value_or(a["unbiased"].flag() ? 1 : 0);
  if (a["dim"].given() && !a["dim"].value.is_boolean()) {
    return as_deviation ? x.std(a["dim"].shape(), a["keepdim"].flag(), correction)
                        : x.var(a["dim"].shape(), a["keepdim"].flag(), correction);
  }
  need(!a["dim"].given() && correction == 1 && !a["keepdim"].flag(), "options without dim");
  return as_deviation ? x.std() : x.var();
}

Results add_in_place(const Arg& a) {
  const Tensor x = a["input"];
  if (a["other"].is_tensor()) return x.add_(a["other"].tensor(), a["alpha"].number());
  need(a["alpha"].real() == 1, "alpha with a number");
  return x.add_(a["other"].number());
}

Results extreme(const Arg& a, bool is_max) {
  const Tensor x = a["input"];
  if (!a["dim"].given()) return is_max ? x.max() : x.min();
  if (a["dim"].is_tensor()) return is_max ? maximum(x, a["dim"]) : minimum(x, a["dim"]);
  const bool keepdim = a["keepdim"].flag();
  return is_max ? x.max_with_indices(a["dim"].dim(), keepdim)
                : x.min_with_indices(a["dim"].dim(), keepdim);
}

Results vector_norm(const Arg& a) {
  need(!a["p"].value.is_string(), "the norm of a matrix");
  const double p = a["p"].maybe_real().value_or(2);
  if (a["dim"].given()) return a.input().norm(p, a["dim"].shape(), a["keepdim"].flag());
  need(!a["keepdim"].flag(), "keepdim without dim");
  return a.input().norm(p);
}

Results clamped(const Arg& a) {
  if (!a["min"].given()) return clamp_max(a.input(), a["max"].number());
  if (!a["max"].given()) return clamp_min(a.input(), a["min"].number());
  return clamp(a["input"], a["min"].number(), a["max"].number());
}

Results chosen(const Arg& a) {
  const Tensor condition = a["condition"];
  if (!a["other"].is_tensor()) return where(condition, a.input(), a["other"].number());
  if (!a["input"].is_tensor()) return where(condition, a["input"].number(), a["other"].tensor());
  return where(condition, a.input(), a["other"].tensor());
}

Results padded(const Arg& a) {
  const bool is_constant = !a.value.contains("mode") || a["mode"].text() == "constant";
  if (is_constant)
    return pad(a["input"], a["pad"].list(), a["value"].given() ? a["value"].number() : 0);
  return pad(a["input"], a["pad"].list(), padding_mode_named(a["mode"]));
}

IsCloseOptions closeness(const Arg& a) {
  return {a["rtol"].real(), a["atol"].real(), a["equal_nan"].flag()};
}

std::vector<args::Subscript> subscripts_of(const Arg& list) {
  std::vector<args::Subscript> all;
  for (std::size_t index = 0; index < list.value.size(); ++index) {
    const Arg each = list.item(index);
    need(!each.value.is_array() && !each.value.is_boolean(), "a list or a boolean as a subscript");
    if (each.is_tensor()) {
      all.emplace_back(each.tensor());
    } else if (each.value.contains("step")) {
      const auto bound = [&](const char* name, int64_t usual) {
        return each[name].given() ? each[name].integer() : usual;
      };
      all.emplace_back(
          indexing::Slice(bound("start", 0), bound("stop", INT64_MAX), bound("step", 1)));
    } else if (each.value.is_string()) {
      all.emplace_back(indexing::ellipsis);
    } else {
      all.push_back(each.given() ? args::Subscript(each.integer()) : indexing::new_axis);
    }
  }
  return all;
}

Results scatter_reduced(const Arg& a) {
  using enum ScatterReduction;
  const auto how = a["reduce"].choice<ScatterReduction>(
      {{"sum", sum}, {"mean", mean}, {"prod", prod}, {"amax", amax}, {"amin", amin}});
  return a.input().scatter_reduce(a["dim"].dim(), a["index"], a["src"], how,
                                  a["include_self"].flag());
}

Results fourier(const Arg& a) {
  using Transform = Tensor (*)(const args::Operand&, const FftOptions&);
  const auto transform = a["kind"].choice<Transform>({{"fft", fft},
                                                      {"ifft", ifft},
                                                      {"fft2", fft2},
                                                      {"ifft2", ifft2},
                                                      {"fftn", fftn},
                                                      {"ifftn", ifftn},
                                                      {"rfft", rfft},
                                                      {"irfft", irfft},
                                                      {"rfft2", rfft2},
                                                      {"irfft2", irfft2},
                                                      {"rfftn", rfftn},
                                                      {"irfftn", irfftn}});
  const auto list = [&](const char* name) {
    return a[name].given() ? a[name].list() : std::vector<int64_t>();
  };
  using enum FftNorm;
  const auto norm =
      a["norm"].choice<FftNorm>({{"backward", backward}, {"forward", forward}, {"ortho", ortho}});
  return transform(a.input(), {list("size"), list("dim"), norm});
}

Results range(const Arg& a) {
  const auto end = a["end"].given() ? a["end"].number() : a["start"].number();
  const auto start = a["end"].given() ? a["start"].number() : 0;
  if (!a["dtype"].given()) return arange(start, end, a["step"].number());
  return arange(start, end, a["step"].number(), {a["dtype"].dtype()});
}

std::optional<int> maybe_dim(const Arg& a) {
  return a["dim"].given() ? std::optional(a["dim"].dim()) : std::nullopt;
}

TensorOptions tensor_options(const Arg& a) { return {a["dtype"].dtype()}; }

// clang-format off
const Table of_tensors{
  UNARY(abs), UNARY(sign), UNARY(floor), UNARY(ceil),
  UNARY(round), UNARY(sqrt), UNARY(rsqrt), UNARY(exp),
  UNARY(expm1), UNARY(log), UNARY(log1p), UNARY(sin),
  UNARY(cos), UNARY(tan), UNARY(atan), UNARY(erf),
  UNARY(tanh), UNARY(sigmoid), UNARY(softplus),
  UNARY(relu), UNARY(silu), UNARY(isnan),
  UNARY(isfinite), UNARY(logical_not),
  UNARY(zeros_like), UNARY(ones_like),
  UNARY(erfc), UNARY(trunc), UNARY(frac), UNARY(square), UNARY(reciprocal), UNARY(exp2),
  UNARY(log2), UNARY(log10), UNARY(asin), UNARY(acos), UNARY(sinh), UNARY(cosh), UNARY(asinh),
  UNARY(acosh), UNARY(atanh), UNARY(isinf), UNARY(selu), UNARY(relu6), UNARY(hardsigmoid),
  UNARY(hardswish), UNARY(mish), UNARY(logsigmoid), UNARY(softsign),
  OP("elu", elu(a.input(), a["alpha"].real())), OP("celu", celu(a.input(), a["alpha"].real())),
  OP("hardtanh", hardtanh(a.input(), a["min_val"].real(), a["max_val"].real())),
  OP("glu", glu(a.input(), a["dim"].integer())), OP("prelu", prelu(a.input(), a["weight"])),
  OP("neg", -a["input"].tensor()),
  OP("gelu", gelu(a["input"], gelu_options(a))),
  OP("leaky_relu", leaky_relu(a["input"], a["negative_slope"].real())),

  {"add", infix<std::plus<>>}, {"sub", infix<std::minus<>>}, {"mul", infix<std::multiplies<>>},
  {"div", infix<std::divides<>>}, {"eq", infix<std::equal_to<>>}, {"lt", infix<std::less<>>},
  {"ne", infix<std::not_equal_to<>>}, {"le", infix<std::less_equal<>>},
  {"gt", infix<std::greater<>>}, {"ge", infix<std::greater_equal<>>},
  BINARY(maximum), BINARY(minimum), BINARY(matmul),
  BINARY(logical_and), BINARY(logical_or),
  OP("pow", a["exponent"].is_tensor() ? pow(a["input"].tensor(), a["exponent"].tensor())
                                      : a["input"].tensor().pow(a["exponent"].number())),
  OP("lerp", lerp(a["input"].tensor(), a["end"].tensor(), a["weight"].real())),
  {"where", chosen}, {"clamp", clamped},
  OP("masked_fill", masked_fill(a["input"], a["mask"], a["value"].number())),
  OP("clamp_min", clamp_min(a.input(), a["min"].number())),
  OP("clamp_max", clamp_max(a.input(), a["max"].number())),
  OP("isclose", isclose(a.input(), a["other"], closeness(a))),
  OP("allclose", full({}, allclose(a.input(), a["other"], closeness(a)), {Dtype::boolean})),
  OP("equal", full({}, equal(a.input(), a["other"]), {Dtype::boolean})),
  OP("nan_to_num", nan_to_num(a.input(), {a["nan"].maybe_real().value_or(0), a["posinf"].maybe_real(),
                                          a["neginf"].maybe_real()})),
  WITH_NUMBER_TOO(remainder), WITH_NUMBER_TOO(fmod), WITH_NUMBER_TOO(floor_divide),
  BINARY(atan2), BINARY(hypot), BINARY(logaddexp), BINARY(xlogy), BINARY(logical_xor),
  BINARY(bmm), BINARY(dot), BINARY(outer),
  OP("linalg_cross", cross(a.input(), a["other"], a["dim"].integer())),
  OP("cdist", cdist(a.input(), a["other"], a["p"].real())),
  OP("einsum", einsum(a["equation"].text(), a["operands"].tensors())),

  {"sum", reduction(&Tensor::sum, &Tensor::sum)}, {"mean", reduction(&Tensor::mean, &Tensor::mean)},
  {"amax", reduction(&Tensor::max, &Tensor::max)}, {"amin", reduction(&Tensor::min, &Tensor::min)},
  {"argmax", place(&Tensor::argmax, &Tensor::argmax)}, OP("var", variance(a, false)),
  {"argmin", place(&Tensor::argmin, &Tensor::argmin)},
  OP("max", extreme(a, true)), OP("min", extreme(a, false)), OP("std", variance(a, true)),
  METHOD("logsumexp", logsumexp(a["dim"].shape(), a["keepdim"].flag())),
  {"prod", reduction(&Tensor::prod, &Tensor::prod)}, {"all", reduction(&Tensor::all, &Tensor::all)},
  {"any", reduction(&Tensor::any, &Tensor::any)}, {"norm", vector_norm},
  {"nansum", reduction(&Tensor::nansum, &Tensor::nansum)},
  {"nanmean", reduction(&Tensor::nanmean, &Tensor::nanmean)},
  OP("count_nonzero", a["dim"].given() ? a.input().count_nonzero(a["dim"].shape())
                                       : a.input().count_nonzero()),
  METHOD("trace", trace()), METHOD("nonzero", nonzero()), METHOD("diff", diff(a["dim"].dim())),
  METHOD("cumsum", cumsum(a["dim"].dim())), METHOD("cumprod", cumprod(a["dim"].dim())),
  METHOD("sort", sort(a["dim"].dim(), a["descending"].flag())),
  METHOD("argsort", argsort(a["dim"].dim(), a["descending"].flag())),
  METHOD("topk", topk(a["k"].integer(), a["dim"].dim(), a["largest"].flag())),
  METHOD("kthvalue", kthvalue(a["k"].integer(), a["dim"].dim(), a["keepdim"].flag())),
  OP("median", a["dim"].given() ? Results(a.input().median(a["dim"].dim(), a["keepdim"].flag()))
                                : a.input().median()),
  OP("searchsorted", searchsorted(a["sorted_sequence"].tensor(), a["input"], a["right"].flag())),
  {"fourier", fourier},
  OP("fftshift", fftshift(a.input(), a["dim"].shape())),
  OP("ifftshift", ifftshift(a.input(), a["dim"].shape())),
  OP("softmax", softmax(a["input"], a["dim"].dim())),
  OP("log_softmax", log_softmax(a["input"], a["dim"].dim())),

  METHOD("clone", clone()), METHOD("contiguous", contiguous()), METHOD("detach", detach()),
  METHOD("to", to(a["dtype"].dtype())),
  METHOD("reshape", reshape(a["shape"].shape())),
  METHOD("view", view(a["shape"].shape())),
  METHOD("expand", expand(a["size"].shape())),
  METHOD("permute", permute(a["dims"].shape())),
  METHOD("transpose", transpose(a["dim"].dim(), a["dim1"].dim())),
  METHOD("flatten", flatten(a["start_dim"].dim(), a["end_dim"].dim())),
  OP("squeeze", a["dim"].given() ? a.input().squeeze(a["dim"].dim()) : a.input().squeeze()),
  METHOD("chunk", chunk(a["chunks"].integer(), a["dim"].dim())),
  METHOD("unbind", unbind(a["dim"].dim())), METHOD("t", t()),
  METHOD("narrow", narrow(a["dim"].dim(), a["start"].integer(), a["length"].integer())),
  METHOD("unflatten", unflatten(a["dim"].dim(), a["sizes"].shape())),
  METHOD("movedim", movedim(a["dim"].dim(), a["destination"].dim())),
  METHOD("diagonal", diagonal(a["offset"].integer(), a["dim1"].dim(), a["dim2"].dim())),
  METHOD("view_as", view_as(a["other"])), METHOD("reshape_as", reshape_as(a["other"])),
  METHOD("expand_as", expand_as(a["other"])), METHOD("flip", flip(a["dims"].shape())),
  METHOD("roll", roll(a["shifts"].shape(), a["dims"].shape())),
  METHOD("repeat", repeat(a["repeats"].shape())), METHOD("tile", tile(a["dims"].shape())),
  OP("repeat_interleave", a["repeats"].is_tensor()
                              ? a.input().repeat_interleave(a["repeats"].tensor(), maybe_dim(a))
                              : a.input().repeat_interleave(a["repeats"].integer(), maybe_dim(a))),
  METHOD("tril", tril(a["diagonal"].integer())), METHOD("triu", triu(a["diagonal"].integer())),
  METHOD("unfold", unfold(a["dim"].dim(), a["size"].integer(), a["step"].integer())),
  OP("diag", diag(a.input(), a["diagonal"].integer())),
  OP("diag_embed", diag_embed(a.input(), a["offset"].integer())),
  OP("broadcast_tensors", broadcast_tensors(a["tensors"].tensors())),
  OP("meshgrid", meshgrid(a["tensors"].tensors())),
  METHOD("unsqueeze", unsqueeze(a["dim"].dim())),
  METHOD("select", select(a["dim"].dim(), a["index"].integer())),
  METHOD("slice", slice(a["dim"].dim(), a["start"].integer(), a["end"].integer(),
                        a["step"].integer())),
  METHOD("split_with_sizes", split_with_sizes(a["split_sizes"].list(), a["dim"].dim())),
  OP("split", a["split_size"].value.is_array()
                  ? a["input"].tensor().split_with_sizes(a["split_size"].list(), a["dim"].dim())
                  : a["input"].tensor().split(a["split_size"].integer(), a["dim"].dim())),
  OP("cat", cat(a["tensors"].tensors(), a["dim"].dim())),
  OP("stack", stack(a["tensors"].tensors(), a["dim"].dim())),
  {"pad", padded}, {"scatter_reduce", scatter_reduced},
  OP("gather", gather(a["input"].tensor(), a["dim"].dim(), a["index"].tensor())),
  OP("take_along_dim", take_along_dim(a["input"], a["index"], a["dim"].dim())),
  OP("index_select", index_select(a["input"], a["dim"].dim(), a["index"])),
  OP("index_add", index_add(a["input"], a["dim"].dim(), a["index"], a["source"])),
  OP("embedding", a["padding_idx"].given()
                      ? embedding(a["index"].tensor(), a["weight"], a["padding_idx"].integer())
                      : embedding(a["index"], a["weight"])),
  OP("index_copy", index_copy(a.input(), a["dim"].dim(), a["index"], a["source"])),
  OP("index_fill", index_fill(a.input(), a["dim"].dim(), a["index"], a["value"].number())),
  OP("masked_select", masked_select(a.input(), a["mask"])),
  OP("masked_scatter", masked_scatter(a.input(), a["mask"], a["source"])),
  OP("scatter", a["src"].is_tensor() ? a.input().scatter(a["dim"].dim(), a["index"], a["src"].tensor())
                                     : a.input().scatter(a["dim"].dim(), a["index"], a["src"].number())),
  METHOD("scatter_add", scatter_add(a["dim"].dim(), a["index"], a["src"])),
  METHOD("__getitem__", index(subscripts_of(a["subscripts"]))),
  METHOD("index_put", clone().index_put_(subscripts_of(a["indices"]), a["values"], a["accumulate"].flag())),
  OP("one_hot", a["num_classes"].integer() == -1 ? one_hot(a.input())
                                                 : one_hot(a.input(), a["num_classes"].integer())),
  OP("bincount", bincount(a.input(), a["minlength"].integer())),

  {"add_", add_in_place},
  OP("mul_", a["other"].is_tensor() ? a["input"].tensor().mul_(a["other"].tensor())
                                    : a["input"].tensor().mul_(a["other"].number())),
  METHOD("lerp_", lerp_(a["end"], a["weight"].real())),
  METHOD("clamp_", clamp_(a["min"].number(), a["max"].number())),
  METHOD("fill_", fill_(a["value"].number())),
  OP("sub_", a["other"].is_tensor() ? a.input().sub_(a["other"].tensor()) : a.input().sub_(a["other"].number())),
  OP("div_", a["other"].is_tensor() ? a.input().div_(a["other"].tensor()) : a.input().div_(a["other"].number())),
  METHOD("masked_fill_", masked_fill_(a["mask"], a["value"].number())),
  METHOD("scatter_add_", scatter_add_(a["dim"].dim(), a["index"], a["src"])),
  METHOD("zero_", zero_()),
  METHOD("copy_", copy_(a["other"])),

  OP("zeros", zeros(a["size"].shape(), tensor_options(a))),
  OP("ones", ones(a["size"].shape(), tensor_options(a))),
  OP("full", full(a["size"].shape(), a["fill_value"].number(), tensor_options(a))),
  {"arange", range},
  OP("full_like", full_like(a.input(), a["fill_value"].number())),
  OP("eye", eye({a["n"].integer(), a[a["m"].given() ? "m" : "n"].integer()}, tensor_options(a))),
  OP("logspace", logspace(a["start"].number(), a["end"].number(), a["steps"].integer(), tensor_options(a))),
  OP("linspace",
     linspace(a["start"].real(), a["end"].real(), a["steps"].integer(), tensor_options(a))),

  OP("gradients", grad({a["input"]}, a["leaves"].tensors(), {.create_graph = true})),
};
// clang-format on

}  // namespace

const Table& tensor_ops() { return of_tensors; }

}  // namespace lockstep::opinfo
