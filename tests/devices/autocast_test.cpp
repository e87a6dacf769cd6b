#include <lockstep/lockstep.h>

#include "support/devices.h"
#include "support/expect.h"

namespace lockstep::test {
namespace {

struct Mixed : nn::Module {
  Tensor forward(const Tensor& images) {
    const Tensor x = norm.forward(gelu(batch_norm.forward(conv.forward(images))).flatten(2));
    return head.forward((scaled_dot_product_attention(x, x, x) + x).flatten(1));
  }
  nn::Conv2d& conv = add<nn::Conv2d>("conv", 1, 3, 3, Conv2dOptions{}, nn::Bias::without);
  nn::BatchNorm2d& batch_norm = add<nn::BatchNorm2d>("batch_norm", 3);
  nn::LayerNorm& norm = add<nn::LayerNorm>("norm", 9);
  nn::Linear& head = add<nn::Linear>("head", 27, 4);
};

TEST(DeviceAutocast, ProductsAreRoundedToBfloat16AndSummedInFloat32) {
  for (const Device where : {Device(), device(0)}) {
    const Tensor row = full({1, 1024}, 1 + 0x1p-10, {.device = where});
    const Autocast on;
    const Tensor product = matmul(row, row.transpose(0, 1));
    EXPECT_EQ(product.dtype(), Dtype::bfloat16);
    EXPECT_EQ(product.item<float>(), 1024);  // A sum in bfloat16 would stop at 256.
    EXPECT_EQ(softmax(product, 1).dtype(), Dtype::float32);
    const Tensor wide = row.to(Dtype::float64);
    EXPECT_EQ(matmul(wide, wide.transpose(0, 1)).dtype(), Dtype::float64);
    const Autocast off(false);
    EXPECT_GT(matmul(row, row.transpose(0, 1)).item<float>(), 1025);
  }
}

TEST(DeviceAutocast, GradientsStayFloat32AndCloseAlsoThroughACheckpoint) {
  for (const Device where : {Device(), device(0)}) {
    manual_seed(2);
    Mixed model;
    model.to(where);
    const Tensor images = randn({4, 1, 5, 5}, {.device = where});
    const auto gradients = [&](bool autocasts, bool checkpointed) {
      const auto segment = [&](const Tensors& in) { return Tensors{model.forward(in[0])}; };
      Tensor loss;
      {
        const Autocast guard(autocasts);
        const Tensor logits = (checkpointed ? checkpoint(segment, {images}) : segment({images}))[0];
        loss = cross_entropy(logits, arange(4, where));
      }
      EXPECT_EQ(loss.dtype(), Dtype::float32);
      Tensors parts = grad({loss}, model.parameters());
      for (Tensor& part : parts) part = part.flatten();
      return cat(parts);
    };
    const Tensor exact = gradients(false, false);
    const Tensor rounded = gradients(true, false);
    EXPECT_EQ(rounded.dtype(), Dtype::float32);
    const auto error = sqrt((rounded - exact).pow(2).sum() / exact.pow(2).sum()).item<float>();
    EXPECT_GT(error, 1e-4);
    EXPECT_LT(error, 3e-2);
    EXPECT_EQ(gradients(true, true).to_vector<float>(), rounded.to_vector<float>());
  }
}

}  // namespace
}  // namespace lockstep::test
