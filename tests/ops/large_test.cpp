// Inputs large enough to cross the kernels' lanes, buffers, blocks and pieces of threaded work.
#include <gtest/gtest.h>

#include <cmath>
#include <functional>

#include <lockstep/array/threads.h>
#include <lockstep/autograd/ops.h>
#include <lockstep/base/scoped.h>

#include "ops/close.h"
#include "ops/table.h"

namespace lockstep::test {
namespace {

using Op = std::function<Tensor(const Tensors&)>;

struct Large {
  std::string name;
  std::vector<Shape> shapes;
  Op op;
  Op reference;  ///< The same by other kernels, or in parts that each fit one block.
  bool uses_gemm = false;
};

/// Applies `op` to slices along `dim` of the first input, and joins the results.
Op in_parts(int dim, std::int64_t size, const Op& op) {
  return [=](Tensors inputs) {
    Tensors parts = inputs[0].split(size, dim);
    for (Tensor& part : parts) {
      inputs[0] = part;
      part = op(inputs);
    }
    return cat(parts, dim);
  };
}

Large by_parts(std::string name, std::vector<Shape> shapes, int dim, std::int64_t size,
               const Op& op, bool uses_gemm = false) {
  return {std::move(name), std::move(shapes), op, in_parts(dim, size, op), uses_gemm};
}

/// Sums of rows as a product, which shares no kernel with sum().
Tensor row_sums(const Tensor& x) { return matmul(x, ones({x.size(-1), 1}, options_like(x))); }

Tensor standardized_rows(const Tensor& x) {
  const Tensor centred = x - row_sums(x) / x.size(-1);
  return centred / sqrt(row_sums(centred * centred) / x.size(-1) + 1e-5);
}

Tensor chances(const Tensor& x) { return exp(x) / row_sums(exp(x)); }

Tensor attention_by_hand(const Tensors& x, const Tensor& added) {
  const Tensor scores = matmul(x[0], x[1].transpose(-1, -2)) / std::sqrt(x[0].size(-1));
  return matmul(chances(scores + added.to(scores.dtype())), x[2]);
}

Tensor future_of(const Tensors& x) {
  return arange(x[1].size(-2)) > arange(x[0].size(-2)).unsqueeze(1);
}

Tensor causal_attention_by_hand(const Tensors& x) {
  return attention_by_hand(x, future_of(x) * -1e4);
}

Tensor causal_attention(const Tensors& x) {
  return scaled_dot_product_attention(x[0], x[1], x[2], {.is_causal = true});
}

/// Queries, keys and values as a transformer cuts them out of [batch, length, 3, heads, width].
Op on_packed_heads(const Op& attention) {
  return [=](const Tensors& x) {
    Tensors parts;
    for (int part = 0; part < 3; ++part) parts.push_back(x[0].select(2, part).transpose(1, 2));
    return attention(parts);
  };
}

Tensor mask_for(const Tensors& x) {
  return randn({x[1].size(-2), x[0].size(-2)}, Generator(2)).transpose(0, 1);
}

/// A convolution, and the same as a sum of one product for each tap.
Large convolution(std::string name, const Shape& images, const Shape& weight, int stride,
                  int rows_padded, int columns_padded, bool uses_gemm = false) {
  const auto by_taps = [=](const Tensors& x) {
    const Tensor padded = pad(x[0], {columns_padded, columns_padded, rows_padded, rows_padded});
    Tensor sum = zeros({}, options_like(x[0]));
    for (int i = 0; i < weight[2]; ++i) {
      for (int j = 0; j < weight[3]; ++j) {
        const Tensor pixels = padded.slice(2, i, padded.size(2) - weight[2] + 1 + i, stride)
                                  .slice(3, j, padded.size(3) - weight[3] + 1 + j, stride);
        sum = sum + linear(pixels.permute({0, 2, 3, 1}), x[1].select(3, j).select(2, i));
      }
    }
    return sum.permute({0, 3, 1, 2});
  };
  const Conv2dOptions options{.stride = stride, .padding = {rows_padded, columns_padded}};
  return {std::move(name),
          {images, weight},
          [=](const Tensors& x) { return conv2d(x[0], x[1], {}, options); },
          by_taps,
          uses_gemm};
}

/// A depthwise convolution, and the same as a dense one with zeros between the channels.
Large by_channels(std::string name, const Shape& images, const Shape& weight,
                  Conv2dOptions options) {
  const auto grouped = [=](const Tensors& x) {
    return conv2d(x[0], x[1], {}, {options.stride, options.padding, options.dilation, weight[0]});
  };
  const auto whole = [=](const Tensors& x) {
    const Tensor own =
        arange(weight[0]).reshape({-1, 1, 1, 1}) == arange(weight[0]).reshape({-1, 1, 1});
    return conv2d(x[0], x[1] * own, {}, options);
  };
  return {std::move(name), {images, weight}, grouped, whole};
}

/// Windows of 2 by 2 that cover the images.
Tensor largest_of_four(const Tensor& x) {
  return x.reshape({x.size(0), x.size(1), x.size(2) / 2, 2, x.size(3) / 2, 2}).max(5).max(3);
}

Tensor scattered_ids(std::int64_t count, std::int64_t limit) {
  return randint(0, limit, {count}, Generator(1));
}

Tensor one_hot(const Tensor& ids, const Tensor& table) {
  return (ids.unsqueeze(1) == arange(table.size(0))).to(table.dtype());
}

// clang-format off
std::vector<Large> large_cases() {
  using X = const Tensors&;
  return {
    by_parts("broadcast", {{67, 1031}, {1031}}, 0, 1, [](X x) { return gelu(x[0]) * x[1]; }),
    by_parts("transposed", {{35, 1031}, {1031, 1}}, 0, 1,
             [](X x) { return (tanh(x[0].transpose(0, 1)) + x[1]).transpose(0, 1).contiguous(); }),
    by_parts("long_run", {{70001}, {}}, 0, 1000, [](X x) { return where(x[0] > 0, x[0], x[1]); }),
    {"sum_of_long_rows", {{2, 70001}}, [](X x) { return x[0].sum(1, true); }, [](X x) { return row_sums(x[0]); }},
    {"sum_of_columns", {{2, 131, 517}}, [](X x) { return x[0].sum(1).unsqueeze(2); },
     [](X x) { return row_sums(x[0].transpose(1, 2)); }},
    by_parts("max", {{131, 5, 103}}, 0, 1, [](X x) { return x[0].max(1); }),
    {"softmax", {{67, 531}}, [](X x) { return softmax(x[0], 1); }, [](X x) { return chances(x[0]); }},
    {"log_softmax", {{67, 531}}, [](X x) { return log_softmax(x[0], 1); }, [](X x) { return log(chances(x[0])); }},
    {"layer_norm", {{131, 531}, {531}, {531}}, [](X x) { return layer_norm(x[0], {531}, x[1], x[2]); },
     [](X x) { return standardized_rows(x[0]) * x[1] + x[2]; }},
    {"batch_norm", {{259, 263}, {263}, {263}}, [](X x) { return batch_norm(x[0], {}, {}, x[1], x[2]); },
     [](X x) { return standardized_rows(x[0].transpose(0, 1)).transpose(0, 1) * x[1] + x[2]; }},
    {"embedding", {{11, 531}}, [](X x) { return embedding(scattered_ids(131, 11), x[0]); },
     [](X x) { return matmul(one_hot(scattered_ids(131, 11), x[0]), x[0]); }},
    by_parts("index_select", {{301, 11}}, 0, 1, [](X x) { return index_select(x[0], 1, scattered_ids(259, 11)); }),
    by_parts("max_pool2d", {{5, 19, 41, 37}}, 0, 1, [](X x) { return max_pool2d(x[0], 3, {2, 1}); }),
    by_parts("avg_pool2d", {{5, 19, 41, 37}}, 1, 3, [](X x) { return avg_pool2d(x[0], 3, {2, 1}); }),
    by_parts("conv2d", {{11, 10, 31, 29}, {6, 5, 3, 3}}, 0, 1,
             [](X x) { return conv2d(x[0], x[1], {}, {.padding = 1, .groups = 2}); }, true),
    by_parts("conv_transpose2d", {{11, 3, 31, 29}, {3, 5, 3, 3}}, 0, 1,
             [](X x) { return conv_transpose2d(x[0], x[1], {}, {.stride = 2}); }, true),
    {"matmul", {{2, 13, 531}, {2, 531, 19}}, [](X x) { return matmul(x[0], x[1]); },
     [](X x) { return (x[0].unsqueeze(3) * x[1].unsqueeze(1)).sum(2); }, true},
    {"attention", {{2, 2, 197, 5}, {2, 2, 150, 5}, {2, 2, 150, 5}}, causal_attention, causal_attention_by_hand},
    {"attention_to_more_keys", {{3, 33, 16}, {1, 300, 16}, {3, 300, 19}}, causal_attention, causal_attention_by_hand},
    {"attention_of_packed_heads", {{3, 70, 3, 3, 32}}, on_packed_heads(causal_attention),
     on_packed_heads(causal_attention_by_hand)},
    {"attention_with_added_mask", {{2, 45, 7}, {2, 290, 7}, {2, 290, 1}},
     [](X x) { return scaled_dot_product_attention(x[0], x[1], x[2], {.mask = mask_for(x)}); },
     [](X x) { return attention_by_hand(x, mask_for(x)); }},
    {"attention_with_boolean_mask", {{2, 45, 1}, {2, 37, 1}, {2, 37, 3}},
     [](X x) { return scaled_dot_product_attention(x[0], x[1], x[2], {.mask = mask_for(x) > 0}); },
     [](X x) { return attention_by_hand(x, (mask_for(x) <= 0) * -1e4); }},
    convolution("conv_3x3", {11, 8, 13, 15}, {24, 8, 3, 3}, 1, 1, 1),
    convolution("conv_3x3_padded_unevenly", {5, 16, 12, 3}, {8, 16, 3, 3}, 1, 0, 3),
    convolution("conv_3x3_of_one_row", {2, 8, 1, 130}, {8, 8, 3, 3}, 1, 1, 1),
    convolution("conv_3x3_of_many_channels", {3, 72, 14, 14}, {64, 72, 3, 3}, 1, 1, 1),
    convolution("conv_of_few_channels", {3, 3, 9, 14}, {5, 3, 2, 5}, 3, 2, 6, true),
    convolution("conv_of_odd_channels", {3, 9, 11, 9}, {8, 9, 3, 3}, 1, 1, 1, true),
    convolution("conv_1x1", {3, 9, 5, 7}, {19, 9, 1, 1}, 1, 0, 0, true),
    convolution("conv_1x1_with_a_stride", {3, 9, 5, 7}, {19, 9, 1, 1}, 2, 0, 0, true),
    {"conv_1x1_in_groups", {{3, 10, 5, 7}, {6, 5, 1, 1}}, [](X x) { return conv2d(x[0], x[1], {}, {.groups = 2}); },
     [](X x) { return cat({conv2d(x[0].slice(1, 0, 5), x[1].slice(0, 0, 3)),
                           conv2d(x[0].slice(1, 5, 10), x[1].slice(0, 3, 6))}, 1); }, true},
    {"conv_transpose_1x1_with_a_margin", {{3, 4, 5, 7}, {4, 6, 1, 1}},
     [](X x) { return conv_transpose2d(x[0], x[1], {}, {.output_padding = 1, .dilation = 2}); },
     [](X x) { return pad(conv_transpose2d(x[0], x[1]), {0, 1, 0, 1}); }, true},
    by_channels("conv_by_channels", {9, 19, 21, 23}, {19, 1, 3, 3}, {.padding = 1}),
    by_channels("conv_by_channels_dilated", {2, 3, 11, 13}, {3, 1, 2, 3}, {{2, 3}, {3, 1}, {2, 1}}),
    {"max_pool2d_of_fours", {{3, 43, 18, 22}}, [](X x) { return max_pool2d(x[0], 2); },
     [](X x) { return largest_of_four(x[0]); }},
    {"max_pool2d_with_a_rest", {{3, 43, 19, 22}}, [](X x) { return max_pool2d(x[0], 2); },
     [](X x) { return largest_of_four(x[0].slice(2, 0, 18)); }},
    {"batch_norm_of_many_rows", {{4201, 19}, {19}, {19}}, [](X x) { return batch_norm(x[0], {}, {}, x[1], x[2]); },
     [](X x) { return standardized_rows(x[0].transpose(0, 1)).transpose(0, 1) * x[1] + x[2]; }},
    by_parts("permuted", {{37, 41, 3, 9}}, 0, 1,
             [](X x) { return x[0].permute({2, 3, 1, 0}).contiguous().permute({3, 0, 1, 2}); }),
  };
}
// clang-format on

/// The output and the gradients.
Tensors evaluate(const Op& op, const std::vector<Shape>& shapes, Dtype dtype, int threads) {
  const detail::OnExit restore([before = num_threads()] { set_num_threads(before); });
  set_num_threads(threads);
  const Generator generator(7);
  Tensors inputs;
  for (const Shape& shape : shapes) {
    inputs.push_back(randn(shape, generator).to(dtype).requires_grad_());
  }
  const Tensor output = op(inputs);
  Tensors results = gradients({output}, inputs, {randn(output.shape(), generator).to(dtype)});
  results.push_back(output.detach());
  return results;
}

class LargeOp : public testing::TestWithParam<std::size_t> {
 public:
  const Large large = large_cases()[GetParam()];
};

TEST_P(LargeOp, MatchesItsReference) {
  const Tensors expected = evaluate(large.reference, large.shapes, Dtype::float64, 1);
  EXPECT_TRUE(are_close(evaluate(large.op, large.shapes, Dtype::float64, 3), expected, 1e-10));
  EXPECT_TRUE(are_close(evaluate(large.op, large.shapes, Dtype::float32, 3), expected, 2e-4));
}

TEST_P(LargeOp, IgnoresTheNumberOfThreads) {
  // The float64 GEMM is our own, and keeps the promise that oneDNN's cannot.
  const Dtype dtype = large.uses_gemm ? Dtype::float64 : Dtype::float32;
  EXPECT_TRUE(are_close(evaluate(large.op, large.shapes, dtype, 3),
                        evaluate(large.op, large.shapes, dtype, 1)));
}

INSTANTIATE_TEST_SUITE_P(Table, LargeOp, testing::Range<std::size_t>(0, large_cases().size()),
                         [](const auto& row) { return large_cases()[row.param].name; });

TEST(LargeProducts, AreRightWhenTheirRowsLieAPowerOfTwoApart) {
  const int threads = num_threads();
  set_num_threads(1);
  const Tensor b = randn({300, 1024}).slice(1, 3, 600);
  const Tensor bias = randn({597});
  for (const Tensor& a : {randn({20, 300}), randn({300, 20}).transpose(0, 1)}) {
    const Tensor expected = matmul(a.to(Dtype::float64), b.to(Dtype::float64));
    EXPECT_LT(abs(matmul(a, b) - expected).max().item<double>(), 1e-3);
    EXPECT_LT(abs(linear(a, b.transpose(0, 1), bias) - bias - expected).max().item<double>(), 1e-3);
  }
  set_num_threads(threads);
}

}  // namespace
}  // namespace lockstep::test
