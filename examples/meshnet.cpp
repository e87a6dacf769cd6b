// A mesh graph network (Pfaff et al., 2021) that learns the Laplacian of a field on irregular
// meshes. The meshes differ in size, so a collate function merges those of a batch into one graph.
#include <lockstep/lockstep.h>

namespace {

using namespace lockstep;
using namespace lockstep::indexing;
using train::NamedTensors;

struct Sizes {
  std::int64_t width = 64;
  std::int64_t rounds = 6;
  std::int64_t side = 20;
};

/// A grid whose nodes have been shifted, with edges both ways between neighbours, and a wave on it.
NamedTensors make_mesh(std::int64_t number, std::int64_t least_side) {
  const std::int64_t side = least_side + number % 5;
  const Tensor ids = arange(side * side).reshape({side, side});
  const Tensor place = ids.flatten().to(Dtype::float64);
  const Tensor x = floor_divide(place, side) + 0.2 * sin(3 * place + number);
  const Tensor y = remainder(place, side) + 0.2 * cos(5 * place + number);
  const double frequency = 0.5 + 0.1 * static_cast<double>(number % 7);
  const Tensor field = (sin(frequency * x + number) * cos(frequency * y)).unsqueeze(1);

  const Tensor first = cat({ids[Slice(0, -1)].flatten(), ids[{Slice(), Slice(0, -1)}].flatten()});
  const Tensor second = cat({ids[Slice(1)].flatten(), ids[{Slice(), Slice(1)}].flatten()});
  return {{"inputs", field.to(Dtype::float32)},
          {"targets", (-2 * frequency * frequency * field).to(Dtype::float32)},
          {"positions", stack({x, y}, 1).to(Dtype::float32)},
          {"senders", cat({first, second})},
          {"receivers", cat({second, first})}};
}

NamedTensors merge_graphs(const std::vector<NamedTensors>& graphs) {
  std::map<std::string, Tensors> parts;
  std::int64_t nodes = 0;
  for (const NamedTensors& graph : graphs) {
    for (const auto& [name, tensor] : graph)
      parts[name].push_back(name == "senders" || name == "receivers" ? tensor + nodes : tensor);
    nodes += graph.at("inputs").size(0);
  }
  NamedTensors merged;
  for (const auto& [name, tensors] : parts) merged[name] = cat(tensors);
  return merged;
}

struct Mlp : nn::Sequential {
  Mlp(std::int64_t in, std::int64_t width) {
    append<nn::Linear>(in, width);
    append<nn::ReLU>();
    append<nn::Linear>(width, width);
    append<nn::LayerNorm>(width);
  }
};

struct MeshNet : nn::Module {
  explicit MeshNet(const Sizes& sizes)
      : encode_nodes(add<Mlp>("encode_nodes", 1, sizes.width)),
        encode_edges(add<Mlp>("encode_edges", 3, sizes.width)),
        update_edges(
            add<nn::ModuleList<Mlp>>("update_edges", sizes.rounds, 3 * sizes.width, sizes.width)),
        update_nodes(
            add<nn::ModuleList<Mlp>>("update_nodes", sizes.rounds, 2 * sizes.width, sizes.width)),
        decode(add<nn::Linear>("decode", sizes.width, 1)) {}

  Tensor forward(const train::Batch& graph) {
    const Tensor& senders = graph["senders"];
    const Tensor& receivers = graph["receivers"];
    const Tensor offsets = graph["positions"][senders] - graph["positions"][receivers];
    Tensor nodes = encode_nodes.forward(graph.inputs);
    Tensor edges = encode_edges.forward(cat({offsets, offsets.norm(2, 1, true)}, 1));
    for (std::size_t round = 0; round < update_edges.size(); ++round) {
      edges =
          edges + update_edges[round].forward(cat({edges, nodes[senders], nodes[receivers]}, 1));
      const Tensor messages = index_add(zeros_like(nodes), 0, receivers, edges);
      nodes = nodes + update_nodes[round].forward(cat({nodes, messages}, 1));
    }
    return decode.forward(nodes);
  }

  Mlp& encode_nodes;
  Mlp& encode_edges;
  nn::ModuleList<Mlp>& update_edges;
  nn::ModuleList<Mlp>& update_nodes;
  nn::Linear& decode;
};

void train_meshnet(const Sizes& sizes, const train::Options& options) {
  if (options.devices.size() > 1)
    throw Error("--device: a graph cannot be cut between devices, so give each rank one");
  MeshNet model(sizes);
  model.to(options.devices[0]);
  DistributedDataParallel ddp(model, Group::world(),
                              {.wire = options.wire, .sharding = options.sharding});
  optim::AdamW optimizer(model.parameters(), {.lr = options.lr});

  const auto meshes = train::make_sample_dataset(
      440, [&](std::int64_t number) { return make_mesh(number, sizes.side); }, merge_graphs);
  train::Run run(options, model, ddp, optimizer, train::subset(meshes, 0, 400));
  if (options.eval) {
    run.evaluate_metrics_on(train::subset(meshes, 400, 440), [&](const train::Batch& graph) {
      return train::MetricSums{
          {"loss", train::MetricSum::of(square(model.forward(graph) - graph.targets))}};
    });
  }
  while (run.next_step()) {
    optimizer.zero_grad();
    // Each node counts the same, however the meshes are spread over the ranks.
    run.backward([&](const train::Batch& graph) {
      return ShardLoss{mse_loss(model.forward(graph), graph.targets),
                       static_cast<double>(graph.targets.size(0))};
    });
    optimizer.step();
  }
  run.finish();
}

}  // namespace

int main(int argc, char** argv) {
  Sizes sizes;
  return train::run_program(
      argc, argv,
      {.description = "Trains a graph network on meshes that it makes itself.",
       .defaults = {.epochs = 3, .batch_size = 4, .lr = 1e-3},
       .body = [&](const auto& options) { train_meshnet(sizes, options); },
       .flags = {{"--width", &sizes.width, "The features of a node or an edge"},
                 {"--rounds", &sizes.rounds, "The rounds of message passing"},
                 {"--side", &sizes.side, "The nodes along a side of the smallest mesh"}}});
}
