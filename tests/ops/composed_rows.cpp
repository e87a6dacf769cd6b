// The rows of the table for ops that are mostly composed of the basic ones.
#include <cmath>

#include "ops/rows.h"

namespace lockstep::test::rows {

using namespace indexing;

namespace {

Tensors both(const Tensor::WithIndices& result) { return {result.values, result.indices}; }

}  // namespace

// clang-format off
Rows composed_pointwise() {
  return {
    {"remainders", ALIKE(remainder(a, b), fmod(a, b), remainder(a, -0.7), fmod(a, 0.7)), two(real, positive)},
    {"floor_divide", OF(floor_divide(a, b)), "floor(a / b)", two(real, positive)},
    {"whole_division", ALIKE(remainder(a - 4, b + 1), fmod(a - 4, b + 1), floor_divide(a - 4, b + 1)), {{below(9, {7}), below(3, {7})}}},
    {"polar", ALIKE(atan2(a, b), hypot(a, b)), two()},
    {"logaddexp", ALIKE(logaddexp(a, b), xlogy(a, b)), two(real, positive)},
    {"closeness", OF(isclose(a, b, {.atol = 1}), isinf(1 / relu(a)), logical_xor(a > 0, b > 0)),
     "isclose(a, b, atol=1), isinf(1 / relu(a)), logical_xor(a > 0, b > 0)", two()},
    {"where_number", ALIKE(where(b, a, 1.5), where(b, 2, a)), onto(real, flags)},
    {"clamp_one_side", ALIKE(clamp_min(a, 0.5), clamp_max(a, 0.5)), one()},
    {"nan_to_num", OF(nan_to_num(masked_fill(masked_fill(a, a > 1, inf), a < -1, NAN), {.nan = 3, .posinf = 4})),
     "nan_to_num(masked_fill(masked_fill(a, a > 1, inf), a < -1, nan), 3, 4)", one()},
    {"parts", ALIKE(trunc(a), frac(a), square(a), exp2(a), erfc(a)), one()},
    {"logarithms", ALIKE(log2(a), log10(a), reciprocal(a), acosh(a + 1)), one(positive)},
    {"arcs", ALIKE(asin(a / 4), acos(a / 4), atanh(a / 4)), one()},
    {"hyperbolic", ALIKE(sinh(a), cosh(a), asinh(a)), one()},
    {"exponential_units", ALIKE(elu(a, 0.5), celu(a, 0.5), selu(a)), one()},
    {"hard_activations", OF(relu6(4 * a), hardtanh(a), hardsigmoid(2 * a), hardswish(2 * a)),
     // The slope of PyTorch's hardsigmoid is rounded to float32.
     "relu6(4 * a), hardtanh(a), relu6(2 * a + 3) / 6, hardswish(2 * a)", one()},
    {"soft_activations", ALIKE(mish(a), logsigmoid(a), softsign(a)), one()},
    {"glu", ALIKE(glu(a), glu(a, 0)), each({{2, 4}})},
    {"prelu", ALIKE(prelu(a, b)), {{real({2, 3}), real({3})}, {real({2, 3, 2}), real({1})}}},
    {"sub_and_div_in_place", ALIKE(a.sub_(b).div_(b).sub_(1).div_(2)), onto(real, positive), true},
    {"masked_fill_in_place", ALIKE(a.masked_fill_(b, 3)), onto(real, flags), true},
  };
}

Rows composed_reductions() {
  const Cases filled = each({{2, 5}, {1, 1}, {2, 3, 2}});
  const Cases empty_too = each({{2, 5}, {2, 3, 2}, {2, 0}});
  return {
    {"prod", ALIKE(a.prod(), a.prod(1), a.prod(0, true)), empty_too},
    {"prod_with_zeros", ALIKE(relu(a).prod(1), relu(a).cumprod(1)), each({{4, 3}})},
    {"std", ALIKE(a.std(), a.std(1)), each({{2, 5}})},
    {"norm", ALIKE(a.norm(), a.norm(1, 1), a.norm(3, 0, true), a.norm(inf, 1)), filled},
    {"truth", ALIKE(a.all(), a.any(), a.all(1), a.any(0, true), a.count_nonzero(), a.count_nonzero(1), a.nonzero()), each({{3, 2}, {2, 0}}, flags)},
    {"without_nan", ALIKE(masked_fill(a, a > 1, NAN).nansum(1), masked_fill(a, a > 1, NAN).nanmean()), each({{2, 5}})},
    {"trace", ALIKE(a.trace()), each({{2, 3}})},
    {"scans", ALIKE(a.cumsum(1), a.cumsum(0), a.cumprod(1), a.diff()), empty_too},
    {"sort", [](const Tensors& in) { return both(in[0].sort(1, true)); }, "a.sort(1, True)", empty_too},
    {"argsort_of_ties", OF(a.argsort(0), a.argsort(0, true)), "[a.argsort(dim=0, descending=d, stable=True) for d in (False, True)]", {{below(3, {9})}}},
    {"topk", [](const Tensors& in) { return both(in[0].topk(2, 1, false)); }, "a.topk(2, 1, False)", each({{2, 5}})},
    {"max_with_indices", [](const Tensors& in) { return both(in[0].max_with_indices(1)); }, "a.max(1)", filled},
    {"min_with_indices", [](const Tensors& in) { return both(in[0].min_with_indices(0, true)); }, "a.min(0, True)", filled},
    {"order_statistics", ALIKE(a.median(), a.median(1).values, a.kthvalue(1, 0).values), filled},
    {"searchsorted", OF(searchsorted(a.sort().values, b), searchsorted(a.sort().values, b, true)),
     "[searchsorted(a.sort().values, b, right=r) for r in (False, True)]", {{below(5, {6}), below(6, {2, 3})}, {below(5, {2, 3}), below(6, {2, 4})}}},
    {"einsum", OF(einsum("bij,bjk->bik", {a, b}), einsum("...ij,...jk", {a, b}), einsum("bij,bji,bki->k", {a, b, b})),
     "einsum('bij,bjk->bik', a, b), einsum('...ij,...jk', a, b), einsum('bij,bji,bki->k', a, b, b)",
     {{real({2, 2, 3}), real({2, 3, 2})}, {real({1, 2, 3}), real({2, 3, 2})}}},
    {"einsum_of_one", OF(einsum("iij->ji", {a}), einsum("iij", {a})), "einsum('iij->ji', a), einsum('iij', a)", each({{2, 2, 3}})},
    {"vector_products", OF(dot(a, b), outer(a, b), cross(a, b)), "dot(a, b), outer(a, b), linalg.cross(a, b)", {{real({3}), real({3})}}},
    {"bmm", ALIKE(bmm(a, b), cdist(a, b), cdist(a, b, 1)), {{real({2, 3, 2}), real({2, 2, 2})}}},
    {"fft", OF(fft(a), ifft2(a, {.norm = FftNorm::ortho}), fftn(a, {.size = {2, 5}})),
     "map(view_as_real, [fft.fft(pairs(a)), fft.ifft2(pairs(a), norm='ortho'), fft.fftn(pairs(a), [2, 5])])", each({{3, 4, 2}})},
    {"rfft", OF(rfft(a), rfftn(a), rfft2(a, {.dim = {2, 0}})),
     "map(view_as_real, [fft.rfft(a), fft.rfftn(a), fft.rfft2(a, dim=[2, 0])])", each({{3, 2, 4}})},
    {"irfft", OF(irfft(a), irfft2(a, {.size = {2, 5}})), "fft.irfft(pairs(a)), fft.irfft2(pairs(a), [2, 5])", each({{2, 3, 2}})},
    {"spectra", OF(complex_mul(a, b), fftshift(a, 0), ifftshift(a, 0)),
     "view_as_real(pairs(a) * pairs(b)), fft.fftshift(a, 0), fft.ifftshift(a, 0)", {{real({3, 2}), real({2, 1, 2})}}},
  };
}

Rows composed_indexing() {
  const Cases boxes = each({{2, 3, 2}, {2, 3, 0}});
  const Cases scattered = {{real({3, 2}), below(3, {4, 2}), real({4, 2})}, {real({3, 3}), below(3, {2, 2}), real({3, 3})}};
  using enum ScatterReduction;
  using enum PaddingMode;
  return {
    {"chunk", [](const Tensors& in) { return in[0].chunk(2, 1); }, "a.chunk(2, 1)", boxes},
    {"unbind", [](const Tensors& in) { return in[0].unbind(1); }, "a.unbind(1)", boxes},
    {"more_views", OF(a.narrow(1, -2, 2), a.movedim(0, -1), a.unflatten(1, {1, 3}).squeeze(), a.diagonal(1), a.diagonal(-1, 1, 2), a[0].t()),
     "a.narrow(1, -2, 2), a.movedim(0, -1), a.unflatten(1, (1, 3)).squeeze(), a.diagonal(1), a.diagonal(-1, 1, 2), a[0].t()", boxes},
    {"slices_that_overlap", OF(a.slice(1, 0, 2) * a.slice(1, 1, 3) + a.select(0, 1).select(0, 0), a * 2), "a[:, :2] * a[:, 1:] + a[1, 0], a * 2", boxes},
    {"reordering", OF(a.flip({0, 1}), a.roll(4, 1), a.roll(-1), a.tril(), a.triu(1), a.unfold(1, 2, 1)),
     "a.flip(0, 1), a.roll(4, 1), a.roll(-1), a.tril(), a.triu(1), a.unfold(1, 2, 1)", boxes},
    {"repeating", OF(a.repeat({2, 1, 2}), a.tile({2}), a.repeat_interleave(2, 0), a.repeat_interleave(b, 1)),
     "a.repeat(2, 1, 2), a.tile([2]), a.repeat_interleave(2, 0), a.repeat_interleave(b, 1)", {{real({2, 3}), below(3, {3})}}},
    {"diagonals", ALIKE(diag_embed(a, 1), diag(a, -1), diag(a[0])), each({{2, 2}})},
    {"meshgrid", [](const Tensors& in) { return meshgrid(in); }, "meshgrid(a, b, indexing='ij')", {{real({2}), real({3})}}},
    {"pad_modes", OF(pad(a, {2, 1, 0, 1}, reflect), pad(a, {4, 0, 1, -1}, replicate), pad(a, {3, 1, 1, 1}, circular)),
     "pad(a, [2, 1, 0, 1], 'reflect'), pad(a, [4, 0, 1, -1], 'replicate'), pad(a, [3, 1, 1, 1], 'circular')", each({{1, 2, 3}})},
    {"basic_subscripts", OF(a[{Slice(), Slice(1, 3)}], a[{ellipsis, -1, new_axis}], a[{1, Slice(0, {}, 2)}]), "a[:, 1:3], a[..., -1, None], a[1, ::2]", each({{2, 3, 2}})},
    {"tensor_subscripts", OF(a[b], a[{Slice(), b, b - 2}], a[{b, Slice(), b}], a[c], a[{1, c[0]}]), "a[b], a[:, b, b - 2], a[b, :, b], a[c], a[1, c[0]]",
     {{real({2, 3, 2}), below(2, {2, 2}), flags({2, 3})}}},
    {"index_put", OF(a.index_put_({Slice(), b}, c, true).index_put_({a > 1}, 7).index_put_({0, Slice(1)}, c[0])),
     "put(put(a.index_add_(1, b, c.expand(2, 2)), a > 1, 7), (0, slice(1, None)), c[0])", {{real({2, 3}), below(3, {2}), real({2})}}, true},
    {"scatter", OF(a.scatter(0, b.argsort(0), c), a.scatter(0, b, 5)), "a.scatter(0, b.argsort(dim=0, stable=True), c), a.scatter(0, b, 5)",
     {{real({3, 2}), below(3, {2, 2}), real({2, 2})}}},
    {"scatter_add", ALIKE(a.scatter_add(0, b, c)), {scattered[0]}},
    {"scatter_add_to_a_part", OF(a.scatter_add(0, b, c)), "a.scatter_add(0, b, c[:2, :2])", {scattered[1]}},
    {"scatter_reduce", OF(a.scatter_reduce(0, b, c, mean), a.scatter_reduce(0, b, c, prod), a.scatter_reduce(0, b, c, amax)),
     "[a.scatter_reduce(0, b, c, how) for how in ('mean', 'prod', 'amax')]", {scattered[0]}},
    {"scatter_reduce_without_self", OF(a.scatter_reduce(0, b, c, sum, false), a.scatter_reduce(0, b, c, mean, false), a.scatter_reduce(0, b, c, amin, false)),
     "[a.scatter_reduce(0, b, c, how, include_self=False) for how in ('sum', 'mean', 'amin')]", {scattered[0]}},
    {"index_copy", ALIKE(index_copy(a, 1, b.argsort(), c), index_fill(a, 1, b, 2)), {{real({2, 3}), below(3, {2}), real({2, 2})}}},
    {"masked", ALIKE(masked_select(a, b), masked_scatter(a, b, c)), {{real({2, 3}), flags({3}), real({6})}}},
    {"counting", ALIKE(one_hot(a), one_hot(a, 6), bincount(a)), {{below(4, {5})}}},
  };
}

Rows composed_spatial() {
  const Cases signals = each({{1, 2, 5}});
  const Cases images = each({{1, 2, 3, 4}});
  const Cases volumes = each({{1, 2, 3, 2, 3}, {0, 1, 3, 2, 3}});
  const Cases filtered = {{real({2, 2, 3, 2, 2}), real({2, 1, 2, 2, 1}), real({2})}};
  using enum InterpolationMode;
  return {
    {"conv3d", OF(conv3d(a, b, c, {.stride = {2, 1, 1}, .padding = 1, .groups = 2})), "conv3d(a, b, c, (2, 1, 1), 1, groups=2)", filtered},
    {"conv3d_same", OF(conv3d(a, b, c, {.dilation = {2, 1, 1}, .groups = 2, .same_padding = true})), "conv3d(a, b, c, 1, 'same', (2, 1, 1), 2)", filtered},
    {"conv_with_padding_mode", OF(conv1d(a, b, {}, {.padding = 2, .padding_mode = PaddingMode::circular})), "conv1d(pad(a, [2, 2], 'circular'), b)",
     {{real({1, 2, 3}), real({1, 2, 3})}}},
    {"conv_transpose1d", OF(conv_transpose1d(a, b, c, {2, 1, 1})), "conv_transpose1d(a, b, c, 2, 1, 1)", {{real({1, 2, 3}), real({2, 2, 3}), real({2})}}},
    {"conv_transpose3d", OF(conv_transpose3d(a, b, c, {{2, 1, 1}, {1, 0, 0}, {1, 0, 0}, {2, 1, 1}, 2})),
     "conv_transpose3d(a, b, c, (2, 1, 1), (1, 0, 0), (1, 0, 0), 2, (2, 1, 1))", filtered},
    {"pool1d", ALIKE(max_pool1d(a, 2), avg_pool1d(a, 2), adaptive_max_pool1d(a, 3), adaptive_avg_pool1d(a, 3)), signals},
    {"pool3d", ALIKE(max_pool3d(a, 2), avg_pool3d(a, 2), adaptive_max_pool3d(a, 2), adaptive_avg_pool3d(a, 2)), volumes},
    {"pool_ceil_mode", OF(max_pool2d(a, 2, {.ceil_mode = true}), avg_pool2d(a, 3, {.stride = 2, .padding = 1, .ceil_mode = true})),
     "max_pool2d(a, 2, ceil_mode=True), avg_pool2d(a, 3, 2, 1, True)", images},
    {"interpolate", OF(interpolate(a, {.scale_factor = {2}}), interpolate(a, {.size = {4, 3}, .mode = linear}), interpolate(a, {{5}, {}, cubic, true})),
     "interpolate(a, scale_factor=2), interpolate(a, (4, 3), mode='bilinear'), interpolate(a, 5, None, 'bicubic', True)", images},
    {"interpolate_antialiased", OF(interpolate(a, {.size = {2}, .mode = linear, .antialias = true}), interpolate(a, {.size = {5, 2}, .mode = cubic, .antialias = true})),
     "interpolate(a, 2, mode='bilinear', antialias=True), interpolate(a, (5, 2), mode='bicubic', antialias=True)", images},
    {"interpolate_volumes", OF(interpolate(a, {.scale_factor = {1.5}, .mode = linear})), "interpolate(a, scale_factor=1.5, mode='trilinear')", volumes},
    {"grid_sample", OF(grid_sample(a, b), grid_sample(a, b, {linear, PaddingMode::reflect, true}), grid_sample(a, b, {nearest, PaddingMode::replicate})),
     "grid_sample(a, b), grid_sample(a, b, 'bilinear', 'reflection', True), grid_sample(a, b, 'nearest', 'border')",
     {{real({1, 2, 2, 3}), real({1, 2, 2, 2})}, {real({1, 1, 2, 2, 2}), real({1, 1, 1, 3, 3})}}},
    {"pixel_shuffle", ALIKE(pixel_shuffle(a, 2), pixel_unshuffle(a, 2)), each({{1, 4, 2, 2}})},
  };
}

Rows composed_networks() {
  const Cases weighted = {{real({4, 3}), below(3, {4}), statistic({3})}, {real({2, 3, 2}), below(3, {2, 2}), statistic({3})}};
  using enum Reduction;
  return {
    {"instance_norm", OF(instance_norm(a, b, c)), "instance_norm(a, None, None, b, c)", {{real({2, 2, 3}), real({2}), real({2})}}},
    {"normalize", ALIKE(normalize(a), cosine_similarity(a, b)), {{real({2, 3}), real({1, 3})}}},
    {"grouped_query_attention", OF(scaled_dot_product_attention(a, b, c, {.is_causal = true, .enable_gqa = true}),
                                   scaled_dot_product_attention(a, b, c, {.mask = d, .enable_gqa = true})),
     "attend(a, b, c, is_causal=True, enable_gqa=True), attend(a, b, c, d, enable_gqa=True)",
     {{real({1, 4, 2, 2}), real({1, 2, 2, 2}), real({1, 2, 2, 1}), statistic({4, 1, 2})}}},
    {"rotary_embedding", OF(rotary_embedding(a, cos(b), sin(b)), rotary_embedding(a, cos(b), sin(b), {.interleaved = true})),
     "cat([(z := complex(a[..., :2], a[..., 2:4]) * exp(1j * b)).real, z.imag, a[..., 4:]], -1), "
     "cat([view_as_real(complex(a[..., 0:4:2], a[..., 1:4:2]) * exp(1j * b)).flatten(-2), a[..., 4:]], -1)", {{real({2, 2, 5}), real({2, 2})}}},
    {"class_weights", OF(cross_entropy(a, b, {.weight = c}), cross_entropy(a, b, {1, 0.2, mean, c}), nll_loss(a, b, {1, mean, c}), nll_loss(a, b, {.reduction = none})),
     "cross_entropy(a, b, c), cross_entropy(a, b, c, ignore_index=1, label_smoothing=0.2), nll_loss(a, b, c, ignore_index=1), nll_loss(a, b, reduction='none')",
     weighted},
    {"robust_losses", OF(huber_loss(a, b, sum, 0.7), smooth_l1_loss(a, b, none, 0.7)),
     "huber_loss(a, b, 'sum', 0.7), smooth_l1_loss(a, b, reduction='none', beta=0.7)", alike_pairs()},
    {"kl_div", OF(kl_div(a, b, batchmean), kl_div(a, b, none, true)), "kl_div(a, b, reduction='batchmean'), kl_div(a, b, reduction='none', log_target=True)",
     {{real({2, 3}), positive({2, 3})}}},
    {"binary_weights", OF(binary_cross_entropy_with_logits(a, b, {.weight = c, .pos_weight = 2 * c}), binary_cross_entropy(sigmoid(a), b, {.weight = c})),
     "binary_cross_entropy_with_logits(a, b, c, pos_weight=2 * c), binary_cross_entropy(sigmoid(a), b, c)", {{real({2, 3}), fraction({2, 3}), statistic({3})}}},
  };
}
// clang-format on

}  // namespace lockstep::test::rows
