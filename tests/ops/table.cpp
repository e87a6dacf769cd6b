// The table of ops, and the rows of the basic ones.
#include "ops/rows.h"

namespace lockstep::test {
namespace {

using namespace rows;

// clang-format off
Rows arithmetic() {
  return {
    {"add", ALIKE(a + b), two()},
    {"sub", ALIKE(a - b), two()},
    {"mul", ALIKE(a * b), two()},
    {"div", ALIKE(a / b), two(real, positive)},
    {"add_number", ALIKE(a + 1.5, 2 + a), one()},
    {"sub_number", ALIKE(a - 1.5, 2 - a), one()},
    {"mul_number", ALIKE(a * 1.5, 2 * a), one()},
    {"div_number", ALIKE(a / 1.5, 2 / a), one(positive)},
    {"mul_by_itself", ALIKE(a * a), one()},
    {"mul_by_integers", ALIKE(a * b), {{real({2, 3}), below(5, {3})}}},
    {"neg", ALIKE(-a), one()},
    {"pow", ALIKE(pow(a, b)), two(positive, real)},
    {"pow_of_integers", ALIKE(pow(a + 1, b)), {{below(4, {3}), real({3})}}},
    {"pow_whole", ALIKE(a.pow(0), a.pow(1), a.pow(2), a.pow(3), a.pow(4)), one()},
    {"pow_real", ALIKE(a.pow(0.5), a.pow(-1.5)), one(positive)},
    {"lerp", ALIKE(lerp(a, b, 0.25), lerp(a, b, 0.75)), two()},
  };
}

Rows selection() {
  return {
    {"compare", ALIKE(a == b, a != b, a < b, a <= b, a > b, a >= b), two()},
    {"compare_ties", ALIKE(a == b, a != b, a < b, a <= b, a > b, a >= b), {{below(2, {6}), below(3, {6})}}},
    {"compare_number", ALIKE(a == 1, a != 1, a < 1, a <= 1, a > 1, a >= 1), {{below(3, {4})}, {real({})}}},
    {"logical", ALIKE(logical_and(a, b), logical_or(a, b), logical_not(a)), two(flags, flags)},
    {"classify", ALIKE(isnan(log(a)), isfinite(1 / relu(a))), one()},
    {"where", ALIKE(where(c, a, b)),
     {{real({2, 3}), real({2, 3}), flags({2, 3})}, {real({2, 1}), real({}), flags({3})},
      {real({}), real({}), flags({})}, {real({0, 2}), real({2}), flags({1})}}},
    {"masked_fill", ALIKE(masked_fill(a, b, 7)), onto(real, flags)},
    {"maximum", ALIKE(maximum(a, b)), two()},
    {"minimum", ALIKE(minimum(a, b)), two()},
    {"clamp", ALIKE(clamp(a, -1, 0.5), clamp(a, 0, inf)), one()},
  };
}

Rows unary() {
  return {
    {"abs", ALIKE(abs(a)), one()},
    {"sign", ALIKE(sign(a)), one()},
    {"floor", ALIKE(floor(a)), one()},
    {"ceil", ALIKE(ceil(a)), one()},
    {"round", ALIKE(round(a)), one()},
    {"sqrt", ALIKE(sqrt(a)), one(positive)},
    {"rsqrt", ALIKE(rsqrt(a)), one(positive)},
    {"exp", ALIKE(exp(a)), one()},
    {"expm1", ALIKE(expm1(a)), one()},
    {"log", ALIKE(log(a)), one(positive)},
    {"log1p", ALIKE(log1p(a)), one(positive)},
    {"sin", ALIKE(sin(a)), one()},
    {"cos", ALIKE(cos(a)), one()},
    {"tan", ALIKE(tan(a)), one(fraction)},
    {"atan", ALIKE(atan(a)), one()},
    {"erf", ALIKE(erf(a)), one()},
  };
}

Rows activations() {
  const Cases rows = each({{2, 3, 2}, {2, 1}, {0, 3}, {2, 0}});
  return {
    {"tanh", ALIKE(tanh(a)), one()},
    {"sigmoid", ALIKE(sigmoid(a)), one()},
    {"softplus", ALIKE(softplus(a)), one()},
    {"relu", ALIKE(relu(a)), one()},
    {"leaky_relu", ALIKE(leaky_relu(a), leaky_relu(a, 0.3)), one()},
    {"silu", ALIKE(silu(a)), one()},
    {"gelu", ALIKE(gelu(a)), one()},
    {"gelu_tanh", OF(gelu(a, GeluApproximation::tanh)), "gelu(a, approximate='tanh')", one()},
    {"dropout_of_none_or_all", ALIKE(dropout(a, 0), dropout(a, 1)), one()},
    {"softmax", ALIKE(softmax(a, -1), softmax(a, 0)), rows},
    {"log_softmax", ALIKE(log_softmax(a, -1), log_softmax(a, 0)), rows},
  };
}

Rows views() {
  const Cases blocks = each({{2, 3, 2}, {0, 3, 2}});
  const Cases matrices = each({{2, 5}, {0, 5}});
  return {
    {"to_dtype", OF(a.to(Dtype::float32).to(a.dtype())), "a.float().double()", one()},
    {"to_integers", OF(a.to(Dtype::int64), a.to(Dtype::boolean)), "a.long(), a.bool()", one()},
    {"to_device", OF(a.to(Device()).to(a.device())), "a", one()},
    {"contiguous", ALIKE(a.contiguous()), one()},
    {"clone", ALIKE(a.clone()), one()},
    {"reshape", OF(a.reshape({-1, 1})), "a.reshape(-1, 1)", one()},
    {"flatten", ALIKE(a.flatten()), one()},
    {"flatten_some", ALIKE(a.flatten(1), a.flatten(0, -2)), blocks},
    {"squeeze", ALIKE(a.squeeze(1), a.squeeze(-1)), each({{2, 1, 3}, {0, 1}})},
    {"unsqueeze", ALIKE(a.unsqueeze(0), a.unsqueeze(-1)), one()},
    {"permute", OF(a.permute({-1, 0, 1})), "a.permute(-1, 0, 1)", blocks},
    {"transpose", ALIKE(a.transpose(-1, 1)), blocks},
    {"expand", OF(a.expand({2, -1, 3})), "a.expand(2, -1, 3)", each({{2, 1}, {1, 3}, {0, 1}})},
    {"expand_scalar", OF(a.expand({2}), a.expand({0})), "a.expand(2), a.expand(0)", each({{}})},
    {"slice", OF(a.slice(1, 1, 4), a.slice(-1, -4, 99, 2), a.slice(1, 3, 1)),
     "a[:, 1:4], a[:, -4:99:2], a[:, 3:1]", matrices},
    {"select", ALIKE(a.select(1, 0), a.select(-1, -1), a.select(1, -2)), matrices},
    {"split", ALIKE(a.split(2, 1)), matrices},
    {"split_with_one_part_used", ALIKE(a.split(2, -1)[1]), matrices},
    {"split_with_sizes", OF(a.split_with_sizes({1, 0, 4}, 1)), "a.split([1, 0, 4], 1)", matrices},
  };
}

Rows reductions() {
  const Cases filled = each({{2, 3}, {}});
  const Cases blocks = each({{2, 3, 2}, {0, 3, 2}});
  const Cases hollow = each({{2, 3, 2}, {0, 3, 2}, {2, 0, 2}});
  return {
    {"sum", ALIKE(a.sum()), one()},
    {"sum_dims", OF(a.sum(1), a.sum({0, -1}, true)), "a.sum(1), a.sum((0, -1), True)", hollow},
    {"mean", ALIKE(a.mean()), filled},
    {"mean_dims", OF(a.mean(-1), a.mean({1, 2}, true)), "a.mean(-1), a.mean((1, 2), True)", blocks},
    {"var", ALIKE(a.var()), each({{2, 3}})},
    {"var_dims", OF(a.var(1), a.var({1, 2}, true, 0)),
     "a.var(1), a.var((1, 2), keepdim=True, correction=0)", blocks},
    {"max_min", ALIKE(a.max(), a.min()), filled},
    {"max_dims", OF(a.max(1), a.max({2, 1}, true)), "a.amax(1), a.amax((2, 1), True)", blocks},
    {"min_dims", OF(a.min(1), a.min({2, 1}, true)), "a.amin(1), a.amin((2, 1), True)", blocks},
    {"argmax_argmin", ALIKE(a.argmax(), a.argmin()), filled},
    {"argmax_argmin_dim", ALIKE(a.argmax(1), a.argmax(-1, true), a.argmin(1, true)), blocks},
    {"logsumexp", OF(a.logsumexp(1), a.logsumexp({1, 2}, true)),
     "a.logsumexp(1), a.logsumexp((1, 2), True)", blocks},
  };
}

Rows in_place() {
  const Cases matrix = {{real({3, 4}), real({2})}, {real({3, 4}), real({})}, {real({0, 4}), real({2})}};
  const Cases square = each({{3, 3}});
  Rows rows = {
    {"add_", ALIKE(a.add_(b)), onto()},
    {"add_scaled_", OF(a.add_(b, -0.5)), "a.add_(b, alpha=-0.5)", onto()},
    {"add_number_", ALIKE(a.add_(1.5)), one()},
    {"mul_", ALIKE(a.mul_(b)), onto()},
    {"mul_number_", ALIKE(a.mul_(1.5)), one()},
    {"lerp_", ALIKE(a.lerp_(b, 0.25)), onto()},
    {"clamp_", ALIKE(a.clamp_(-1, 0.5)), one()},
    {"fill_", ALIKE(a.fill_(3)), one()},
    {"copy_", ALIKE(a.copy_(b)), onto()},
    {"add_to_view_", OF(a.slice(1, 1, 3).add_(b), a), "a[:, 1:3].add_(b), a", matrix},
    {"mul_view_", OF(a.slice(1, 0, 4, 2).mul_(b), a), "a[:, ::2].mul_(b), a", matrix},
    {"lerp_view_", OF(a.slice(1, 2, 4).lerp_(b, 0.75), a), "a[:, 2:].lerp_(b, 0.75), a", matrix},
    {"copy_to_view_", OF(a.split(2, 1)[1].copy_(b), a), "a[:, 2:].copy_(b), a", matrix},
    {"clamp_view_", ALIKE(a.transpose(0, 1).select(0, 1).clamp_(-1, 0.5), a), square},
    {"fill_view_", ALIKE(a.select(1, 1).select(0, 2).fill_(3), a), square},
    {"earlier_view_follows_", ALIKE(a.select(0, 1), a.select(1, 0).mul_(3), a.add_(1)), square},
    {"mul_by_itself_", OF(a.mul_(a)), "a * a", one()},
    {"mul_by_own_transpose_", OF(a.mul_(a.transpose(0, 1))), "a * a.T", square},
    {"copy_overlapping_", OF(a.slice(0, 1, 3).copy_(a.slice(0, 0, 2)), a), "a[:2], a[[0, 0, 1]]", square},
    {"copy_into_constant_", OF(a.select(0, 1).copy_(b), a), "a[1].copy_(b), a", {{statistic({2, 3}), real({3})}}},
  };
  for (Row& row : rows) row.writes_first_input = true;
  return rows;
}

Rows joining_and_indexing() {
  return {
    {"cat", OF(cat({a, b, a}, -1)), "cat([a, b, a], -1)",
     {{real({2, 1}), real({2, 3})}, {real({2, 0}), real({2, 2})}, {real({0, 1}), real({0, 2})}}},
    {"stack", OF(stack({a, b}), stack({a, b}, -1)), "stack([a, b]), stack([a, b], -1)", alike_pairs()},
    {"pad", OF(pad(a, {1, 2}), pad(a, {-1, 1, 1, 0}, 5), pad(a, {0, -2})),
     "pad(a, (1, 2)), pad(a, (-1, 1, 1, 0), value=5), pad(a, (0, -2))", each({{2, 3}, {0, 3}})},
    {"take_along_dim", ALIKE(take_along_dim(a, b, 1)),
     {{real({2, 3}), below(3, {2, 4})}, {real({2, 3}), below(3, {1, 2})},
      {real({1, 3}), below(3, {2, 2})}, {real({2, 3}), below(3, {2, 0})}}},
    {"index_select", ALIKE(index_select(a, 0, b), index_select(a, -1, b)),
     {{real({3, 3}), below(3, {4})}, {real({3}), below(3, {})}, {real({3, 3}), below(3, {0})}}},
    {"index_add", ALIKE(index_add(a, 1, b, c)),
     {{real({2, 3}), below(3, {4}), real({2, 4})}, {real({2, 3}), below(3, {0}), real({2, 0})}}},
    {"embedding", ALIKE(embedding(a, b)),
     {{below(3, {2, 3}), real({4, 2})}, {below(3, {}), real({4, 2})}, {below(3, {0}), real({4, 2})}}},
  };
}

Rows products() {
  const auto pair = [](Shape a, Shape b) { return Case{real(a), real(b)}; };
  const auto layer = [](Shape input) { return Case{real(input), real({2, 3}), real({2})}; };
  return {
    {"matmul", ALIKE(matmul(a, b)), {pair({2, 3}, {3, 4}), pair({1, 3}, {3, 1}), pair({3, 1}, {1, 2})}},
    {"matmul_vectors", ALIKE(matmul(a, b)),
     {pair({3}, {3}), pair({2, 3}, {3}), pair({3}, {3, 2}), pair({3}, {2, 3, 2}), pair({2, 2, 3}, {3})}},
    {"matmul_batches", ALIKE(matmul(a, b)),
     {pair({2, 2, 3}, {2, 3, 2}), pair({2, 2, 3}, {3, 2}), pair({2, 3}, {2, 3, 2}), pair({2, 1, 1, 2}, {3, 2, 2})}},
    {"matmul_empty", ALIKE(matmul(a, b)),
     {pair({0, 3}, {3, 2}), pair({2, 0}, {0, 2}), pair({2, 3}, {3, 0}), pair({0, 2, 3}, {1, 3, 2}), pair({0}, {0})}},
    {"matmul_by_itself", ALIKE(matmul(a, a)), each({{3, 3}})},
    {"linear", ALIKE(linear(a, b, c)), {layer({4, 3}), layer({3}), layer({2, 2, 3}), layer({0, 3}), layer({2, 0, 3})}},
    {"linear_without_bias", ALIKE(linear(a, b)), {pair({4, 3}, {2, 3}), pair({2, 0}, {3, 0})}},
    {"linear_by_itself", ALIKE(linear(a, a)), each({{2, 3}})},
  };
}

Rows convolutions() {
  const auto layer = [](Shape input, Shape weight, std::int64_t outputs) {
    return Cases{{real(input), real(weight), real({outputs})}, {real(input.with(0, 0)), real(weight), real({outputs})}};
  };
  return {
    {"conv1d", ALIKE(conv1d(a, b)), layer({2, 2, 4}, {3, 2, 2}, 3)},
    {"conv1d_options", OF(conv1d(a, b, c, {.stride = 2, .padding = 3, .dilation = 3, .groups = 2})),
     "conv1d(a, b, c, 2, 3, 3, 2)", layer({1, 4, 5}, {2, 2, 2}, 2)},
    {"conv2d", ALIKE(conv2d(a, b, c)), layer({2, 2, 3, 4}, {3, 2, 2, 3}, 3)},
    {"conv2d_one_pixel", ALIKE(conv2d(a, b)), layer({2, 3, 1, 1}, {2, 3, 1, 1}, 2)},
    {"conv2d_stride", OF(conv2d(a, b, c, {.stride = {2, 3}})), "conv2d(a, b, c, stride=(2, 3))",
     layer({1, 1, 5, 6}, {2, 1, 2, 2}, 2)},
    {"conv2d_padding", OF(conv2d(a, b, c, {.padding = {1, 2}})), "conv2d(a, b, c, padding=(1, 2))",
     layer({1, 2, 2, 2}, {1, 2, 3, 2}, 1)},
    {"conv2d_dilation", OF(conv2d(a, b, c, {.dilation = {3, 2}})), "conv2d(a, b, c, dilation=(3, 2))",
     layer({1, 1, 5, 4}, {2, 1, 2, 2}, 2)},
    {"conv2d_groups", OF(conv2d(a, b, c, {.groups = 2})), "conv2d(a, b, c, groups=2)",
     layer({2, 4, 2, 2}, {6, 2, 2, 1}, 6)},
    {"conv2d_depthwise", OF(conv2d(a, b, c, {2, 1, 2, 3})), "conv2d(a, b, c, 2, 1, 2, 3)",
     layer({1, 3, 3, 4}, {3, 1, 2, 2}, 3)},
    {"conv_transpose2d", ALIKE(conv_transpose2d(a, b, c)), layer({2, 3, 2, 2}, {3, 2, 1, 2}, 2)},
    {"conv_transpose2d_stride",
     OF(conv_transpose2d(a, b, c, {.stride = {2, 3}, .padding = {1, 0}, .output_padding = {1, 2}})),
     "conv_transpose2d(a, b, c, (2, 3), (1, 0), (1, 2))", layer({1, 2, 2, 2}, {2, 1, 3, 2}, 1)},
    {"conv_transpose2d_dilation",
     OF(conv_transpose2d(a, b, {}, {.output_padding = {1, 0}, .dilation = {2, 1}, .groups = 2})),
     "conv_transpose2d(a, b, output_padding=(1, 0), dilation=(2, 1), groups=2)",
     layer({1, 4, 2, 2}, {4, 1, 2, 2}, 2)},
  };
}

Rows pooling() {
  const Cases images = each({{2, 2, 3, 4}, {0, 2, 3, 4}});
  const Cases image = each({{1, 2, 4, 5}});
  return {
    {"max_pool2d", ALIKE(max_pool2d(a, 2)), images},
    {"max_pool2d_options", OF(max_pool2d(a, {3, 2}, {.stride = {{1, 2}}, .padding = {1, 0}})),
     "max_pool2d(a, (3, 2), (1, 2), (1, 0))", image},
    {"avg_pool2d", ALIKE(avg_pool2d(a, 2)), images},
    {"avg_pool2d_options", OF(avg_pool2d(a, {3, 2}, {.stride = {{1, 2}}, .padding = 1})),
     "avg_pool2d(a, (3, 2), (1, 2), 1)", image},
    {"avg_pool2d_without_padding", OF(avg_pool2d(a, 3, {.stride = 2, .padding = 1, .count_include_pad = false})),
     "avg_pool2d(a, 3, 2, 1, count_include_pad=False)", image},
    {"adaptive_max_pool2d", OF(adaptive_max_pool2d(a, {2, 3}), adaptive_max_pool2d(a, {4, 1})),
     "adaptive_max_pool2d(a, (2, 3)), adaptive_max_pool2d(a, (4, 1))", images},
    {"adaptive_avg_pool2d", OF(adaptive_avg_pool2d(a, {2, 3}), adaptive_avg_pool2d(a, {4, 1})),
     "adaptive_avg_pool2d(a, (2, 3)), adaptive_avg_pool2d(a, (4, 1))", images},
  };
}

Rows normalization() {
  const auto affine = [](Shape input, Shape each_one) { return Case{real(input), real(each_one), real(each_one)}; };
  const auto tracked = [](Shape input) { return Case{real(input), real({2}), real({2}), statistic({2}), statistic({2})}; };
  const Cases rows = {affine({2, 2, 3}, {3}), affine({3}, {3}), affine({0, 3}, {3})};
  const Cases channels = {affine({4, 2}, {2}), affine({2, 2, 3}, {2}), affine({2, 2, 2, 2}, {2}), affine({0, 2, 3}, {2})};
  return {
    {"batch_norm", OF(batch_norm(a, {}, {}, b, c)), "batch_norm(a, None, None, b, c, True)", channels},
    {"batch_norm_bare", OF(batch_norm(a, {}, {}, {}, {}, {.eps = 0.1})),
     "batch_norm(a, None, None, training=True, eps=0.1)", each({{2, 2, 3}})},
    {"batch_norm_tracking", OF(batch_norm(a, d, e, b, {})), "batch_norm(a, d, e, b, None, True)", {tracked({4, 2})}},
    {"batch_norm_eval", OF(batch_norm(a, d, e, b, c, {.training = false, .eps = 0.1})),
     "batch_norm(a, d, e, b, c, eps=0.1)", {tracked({1, 2}), tracked({2, 2, 1, 2}), tracked({0, 2})}},
    {"layer_norm", OF(layer_norm(a, {3}, b, c)), "layer_norm(a, [3], b, c)", rows},
    {"layer_norm_of_matrices", OF(layer_norm(a, {2, 3}, b, c, 0.1)), "layer_norm(a, [2, 3], b, c, 0.1)",
     {affine({2, 2, 3}, {2, 3})}},
    {"layer_norm_bare", OF(layer_norm(a, {3}), layer_norm(a, {3}, {}, c)),
     "layer_norm(a, [3]), layer_norm(a, [3], None, c)", rows},
    {"layer_norm_by_itself", OF(layer_norm(a, {3}, a, a)), "layer_norm(a, [3], a, a)", each({{3}})},
    {"rms_norm", OF(rms_norm(a, {3}, b), rms_norm(a, {3}, {}, 0.1)), "rms_norm(a, [3], b), rms_norm(a, [3], eps=0.1)", rows},
    {"group_norm", ALIKE(group_norm(a, 2, b, c)), {affine({2, 6}, {6}), affine({2, 4, 1, 2}, {4}), affine({0, 4, 2}, {4})}},
    {"group_norm_bare", OF(group_norm(a, 1, {}, {}, 0.1)), "group_norm(a, 1, eps=0.1)", each({{2, 2, 2}})},
  };
}

Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value, const AttentionOptions& options = {}) {
  return scaled_dot_product_attention(query, key, value, options);
}

Rows attention() {
  const auto with = [](Recipe mask) { return Case{real({2, 3, 2}), real({2, 4, 2}), real({2, 4, 1}), mask}; };
  const Cases shapes = {
    {real({2, 1, 3, 2}), real({2, 1, 3, 2}), real({2, 1, 3, 2})},
    {real({2, 2, 2}), real({1, 3, 2}), real({3, 1})},
    {real({0, 2, 2}), real({0, 3, 2}), real({0, 3, 2})},
    {real({0, 2}), real({3, 2}), real({3, 2})},
    {real({2, 2}), real({0, 2}), real({0, 2})},
    {real({66, 1}), real({3, 1}), real({3, 2})}};  // Queries are taken 64 at a time.
  return {
    {"attention", ALIKE(attend(a, b, c)), shapes},
    {"attention_causal", OF(attend(a, b, c, {.is_causal = true})), "attend(a, b, c, is_causal=True)", shapes},
    {"attention_causal_long", OF(attend(a, b, c, {.is_causal = true})), "attend(a, b, c, is_causal=True)",
     {{real({66, 1}), real({68, 1}), real({68, 1})}}},
    {"attention_scale", OF(attend(a, b, c, {.scale = 0.3})), "attend(a, b, c, scale=0.3)", {shapes[0]}},
    {"attention_to_itself", ALIKE(attend(a, a, a)), each({{2, 3, 2}})},
    {"attention_to_itself_causal", OF(attend(a, a, a, {.is_causal = true})), "attend(a, a, a, is_causal=True)", each({{66, 1}})},
    {"attention_mask", OF(attend(a, b, c, {.mask = d})), "attend(a, b, c, d)",
     {with(flags({3, 4})), with(flags({2, 1, 4})), with(statistic({3, 4})), with(real({1, 4})),
      {real({66, 1}), real({3, 1}), real({3, 1}), flags({66, 3})}}},
    {"attention_with_rows_fully_masked", OF(attend(a, b, c, {.mask = d})), "attend(a, b, c, d)", {with(flags({3, 1}))}},
    {"attention_with_rows_at_minus_infinity", OF(attend(a, b, c, {.mask = log(d.to(a.dtype()))})),
     "attend(a, b, c, log(d.double()))", {with(flags({3, 1}))}},
    {"attention_causal_and_mask", OF(attend(a, b, c, {.mask = d, .is_causal = true})),
     "attend(a, b, c, d.tril())", {with(flags({3, 4}))}},
  };
}

Rows losses() {
  const Cases filled = {{real({4, 3}), below(3, {4})}, {real({3}), below(3, {})}, {real({2, 3, 2}), below(3, {2, 2})}};
  Cases labelled = filled;
  labelled.push_back({real({0, 3}), below(3, {0})});
  const Cases soft = {{real({2, 3}), fraction({2, 3})}, {real({3}), fraction({3})}, {real({2, 3, 2}), fraction({2, 3, 2})}};
  const Cases pairs = {{real({2, 3}), fraction({2, 3})}, {real({}), fraction({})}};
  using enum Reduction;
  return {
    {"cross_entropy", ALIKE(cross_entropy(a, b)), filled},
    {"cross_entropy_reductions", OF(cross_entropy(a, b, {.reduction = sum}), cross_entropy(a, b, {.reduction = none})),
     "[cross_entropy(a, b, reduction=r) for r in ('sum', 'none')]", labelled},
    {"cross_entropy_ignoring", OF(cross_entropy(a, b, {.ignore_index = 1}), cross_entropy(a, masked_fill(b, b == 2, -100))),
     "cross_entropy(a, b, ignore_index=1), cross_entropy(a, masked_fill(b, b == 2, -100))", {filled[0], filled[2]}},
    {"cross_entropy_smoothing", OF(cross_entropy(a, b, {1, 0.2, mean}), cross_entropy(a, b, {1, 0.2, none})),
     "[cross_entropy(a, b, ignore_index=1, label_smoothing=0.2, reduction=r) for r in ('mean', 'none')]",
     {filled[0], filled[2]}},
    {"cross_entropy_of_probabilities", OF(cross_entropy(a, b), cross_entropy(a, b, {.label_smoothing = 0.7, .reduction = none})),
     "cross_entropy(a, b), cross_entropy(a, b, label_smoothing=0.7, reduction='none')", soft},
    {"mse_loss", ALIKE(mse_loss(a, b)), pairs},
    {"mse_loss_reductions", OF(mse_loss(a, b, sum), mse_loss(a, b, none)),
     "[mse_loss(a, b, reduction=r) for r in ('sum', 'none')]", alike_pairs()},
    {"l1_loss", ALIKE(l1_loss(a, b)), pairs},
    {"l1_loss_reductions", OF(l1_loss(a, b, sum), l1_loss(a, b, none)),
     "[l1_loss(a, b, reduction=r) for r in ('sum', 'none')]", alike_pairs()},
    {"binary_cross_entropy", ALIKE(binary_cross_entropy_with_logits(a, b)), pairs},
    {"binary_cross_entropy_reductions",
     OF(binary_cross_entropy_with_logits(a, b, sum), binary_cross_entropy_with_logits(a, b, none)),
     "[binary_cross_entropy_with_logits(a, b, reduction=r) for r in ('sum', 'none')]", alike_pairs(fraction)},
  };
}
// clang-format on

}  // namespace

const std::vector<Row>& op_table() {
  static const Rows table = [] {
    Rows all;
    for (const auto family :
         {arithmetic, selection, unary, activations, views, reductions, in_place,
          joining_and_indexing, products, convolutions, pooling, normalization, attention, losses,
          composed_pointwise, composed_reductions, composed_indexing, composed_spatial,
          composed_networks}) {
      for (Row& row : family()) all.push_back(std::move(row));
    }
    return all;
  }();
  return table;
}

}  // namespace lockstep::test
