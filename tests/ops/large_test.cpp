// Inputs large enough to cross the kernels' lanes, buffers, blocks and pieces of threaded work.
#include <gtest/gtest.h>

#include <cmath>
#include <functional>

#include <lockstep/array/scoped.h>
#include <lockstep/array/threads.h>
#include <lockstep/autograd/ops.h>

#include "ops/close.h"
#include "ops/table.h"

namespace lockstep::test {
namespace {

using Op = std::function<Tensor(const Tensors&)>;

struct Large {
  std::string name;
  std::vector<Shape> shapes;
  Op op;
  Op reference;  ///< The same by other kernels, or in parts too small to cross anything.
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

Tensor causal_attention_by_hand(const Tensors& x) {
  const Tensor future = arange(x[1].size(-2)) > arange(x[0].size(-2)).unsqueeze(1);
  const Tensor scores = matmul(x[0], x[1].transpose(-1, -2)) / std::sqrt(x[0].size(-1));
  return matmul(chances(masked_fill(scores, future, -1e4)), x[2]);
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
    {"attention", {{2, 2, 197, 5}, {2, 2, 150, 5}, {2, 2, 150, 5}},
     [](X x) { return scaled_dot_product_attention(x[0], x[1], x[2], {.is_causal = true}); },
     causal_attention_by_hand, true},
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
