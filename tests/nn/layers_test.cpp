#include <lockstep/lockstep.h>

#include "ops/close.h"
#include "ops/fixture.h"
#include "ops/table.h"
#include "support/expect.h"

namespace lockstep::test {
namespace {

Tensor wave_of(const Shape& shape, std::size_t index) {
  return make_seed(zeros(shape, {Dtype::float64}), index);
}

/// As sequence_answers() in make_fixture.py.
void expect_layer_of_pytorch(const std::string& name, nn::Module& layer,
                             const std::function<Tensors()>& call) {
  const std::string prefix = name + ".state.";
  std::map<std::string, Array> state;
  for (const auto& [key, array] : pytorch_answers()) {
    if (key.starts_with(prefix)) state[key.substr(prefix.size())] = array;
  }
  layer.to(Dtype::float64);
  layer.load_state_dict(state);
  Tensors results = call();
  for (Tensor& output : results) output = output.flatten();
  sin(cat(results)).sum().backward();
  for (const Tensor& parameter : layer.parameters()) results.push_back(parameter.grad().flatten());
  EXPECT_TRUE(are_close(cat(results), Tensor(pytorch_answers().at(name + ".results")), 1e-11))
      << name;
}

TEST(SequenceLayers, RecurrentOnesMatchPyTorch) {
  const Tensor x = wave_of({3, 4, 6}, 1);
  nn::LSTM lstm(6, 2, {.num_layers = 2, .batch_first = true, .bidirectional = true});
  expect_layer_of_pytorch("lstm", lstm, [&] {
    const auto [output, hidden, cell] =
        lstm.forward(x, wave_of({4, 3, 2}, 3), wave_of({4, 3, 2}, 4));
    return Tensors{output, hidden, cell};
  });
  nn::GRU gru(6, 2, {.num_layers = 2, .bias = false});
  expect_layer_of_pytorch("gru", gru, [&] {
    const auto [output, hidden] = gru.forward(x);
    return Tensors{output, hidden};
  });
  EXPECT_ERROR(gru.forward(x.select(0, 0)), "GRU", "[4, 6]");
  EXPECT_ERROR(gru.forward(x, zeros({2, 3, 2})), "GRU", "[2, 3, 2]", "[2, 4, 2]");
  EXPECT_EQ(lstm.forward(x.slice(0, 0, 0)).output.shape(), (Shape{0, 4, 4}));
}

TEST(SequenceLayers, AttentionMatchesPyTorch) {
  const Tensor x = wave_of({3, 4, 6}, 1);
  const Tensor y = wave_of({3, 2, 6}, 2);
  for (const nn::AttentionMasks& causal :
       {nn::AttentionMasks{.attn_mask = ones({3, 3}).triu(1) > 0}, {.is_causal = true}}) {
    nn::MultiheadAttention self(6, 2);
    expect_layer_of_pytorch("self_attention", self,
                            [&] { return Tensors{self.forward(x, x, x, causal)}; });
  }
  nn::MultiheadAttention cross(6, 3, {.batch_first = true});
  const Tensor padding = tensor({0, 0, 0, 1, 1, 0}, {3, 2}) > 0;
  expect_layer_of_pytorch("cross_attention", cross, [&] {
    return Tensors{cross.forward(x, y, 2 * y, {padding, wave_of({9, 4, 2}, 5)})};
  });
  EXPECT_ERROR(cross.forward(x, y, y, {padding.t()}), "key_padding_mask", "[2, 3]");
}

TEST(SequenceLayers, DropOnlyInTraining) {
  const Tensor x = randn({5, 4, 8});
  nn::LSTM lstm(8, 8, {.num_layers = 2, .dropout = 0.5});
  nn::MultiheadAttention attention(8, 2, {.dropout = 0.5});
  for (const bool training : {true, false}) {
    lstm.train(training);
    attention.train(training);
    EXPECT_NE(equal(lstm.forward(x).output, lstm.forward(x).output), training);
    EXPECT_NE(equal(attention.forward(x, x, x), attention.forward(x, x, x)), training);
  }
}

TEST(Layers, NormsCanDoWithoutParameters) {
  const Tensor x = randn({3, 4, 5});
  nn::BatchNorm1d batch(4, {.affine = false});
  nn::LayerNorm layer(5, {.affine = false});
  nn::GroupNorm group(2, 4, {.affine = false});
  nn::InstanceNorm1d instance(4);
  nn::RMSNorm rms(5, {}, false);
  EXPECT_TRUE(are_close(batch.forward(x), nn::BatchNorm1d(4).forward(x), 1e-6));
  EXPECT_TRUE(are_close(layer.forward(x), nn::LayerNorm(5).forward(x), 1e-6));
  EXPECT_TRUE(are_close(group.forward(x), nn::GroupNorm(2, 4).forward(x), 1e-6));
  EXPECT_TRUE(are_close(instance.forward(x), layer.forward(x), 1e-6));
  EXPECT_TRUE(are_close(rms.forward(x), nn::RMSNorm(5).forward(x), 1e-6));
  for (const nn::Module* norm : std::vector<nn::Module*>{&batch, &layer, &group, &instance, &rms})
    EXPECT_TRUE(norm->parameters().empty());
}

TEST(Layers, ThePaddingRowStartsAsZerosAndStays) {
  nn::Embedding table(3, 2, -1);
  table.forward(tensor({2, 0, 2, 0}, {4}, {Dtype::int64})).sum().backward();
  EXPECT_TRUE(holds(table.weight[2], {0, 0}));
  EXPECT_TRUE(holds(table.weight.grad(), {2, 2, 0, 0, 0, 0}));
}

TEST(Layers, AListNamesItsChildrenByNumber) {
  nn::Module model;
  auto& list = model.add<nn::ModuleList<nn::Linear>>("blocks", 2, 3, 3);
  list.append(3, 1);
  model.add<nn::Identity>("last");
  Tensor x = ones({3});
  for (nn::Linear& layer : list) x = layer.forward(x);
  EXPECT_EQ(x.shape(), Shape{1});
  EXPECT_TRUE(model.state_dict().contains("blocks.2.bias"));

  std::vector<std::string> names;
  for (const auto& [name, module] : model.named_modules()) names.push_back(name);
  EXPECT_EQ(names,
            (std::vector<std::string>{"", "blocks", "blocks.0", "blocks.1", "blocks.2", "last"}));
  ASSERT_EQ(model.children().size(), 2);
  EXPECT_EQ(&model.children()[0].get(), &list);
  EXPECT_EQ(&list.named_children()[1].module, &list[1]);
}

}  // namespace
}  // namespace lockstep::test
