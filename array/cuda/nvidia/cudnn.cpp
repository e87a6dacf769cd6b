// Builds, caches and runs cuDNN's graphs. It also holds the plugin's entry point.
#include <cudnn_frontend.h>

#include <bit>
#include <map>
#include <mutex>
#include <unordered_map>
#include <vector>

#include <lockstep/array/cuda/nvidia/cudnn.h>
#include <lockstep/array/gpu.h>

namespace lockstep::detail::cuda {
namespace {

namespace frontend = cudnn_frontend;
using frontend::graph::Graph;
using GraphTensor = std::shared_ptr<frontend::graph::Tensor_attributes>;
using Numbers = std::vector<std::int64_t>;

void check_cudnn(cudnnStatus_t status, const char* what) {
  if (status != CUDNN_STATUS_SUCCESS)
    throw Error(std::string(what) + ": " + cudnnGetErrorString(status));
}

void check_frontend(frontend::error_t status) {
  if (status.is_bad()) throw Error("cuDNN: " + status.get_message());
}

frontend::DataType_t graph_type(Dtype dtype) {
  if (dtype == Dtype::bfloat16) return frontend::DataType_t::BFLOAT16;
  return dtype == Dtype::float16 ? frontend::DataType_t::HALF : frontend::DataType_t::FLOAT;
}

template <class Range>
Numbers numbers_of(const Range& range) {
  return {range.begin(), range.end()};
}

/// A tensor's identifier in its graph is its place among the operands, from 1.
std::int64_t uid_of(std::size_t operand) { return static_cast<std::int64_t>(operand) + 1; }

class GraphBuilder {
 public:
  GraphBuilder(Graph& graph, std::span<const GraphOperand> operands)
      : graph_(graph), operands_(operands) {
    graph.set_io_data_type(graph_type(operands[0].dtype))
        .set_intermediate_data_type(frontend::DataType_t::FLOAT)
        .set_compute_data_type(frontend::DataType_t::FLOAT);
  }

  /// cuDNN infers the number of groups from the channels of the input and of the weight.
  void add(GraphKind kind, const Window& window) {
    const auto sliding = [&](auto attributes) {
      attributes.set_padding(numbers_of(window.padding))
          .set_stride(numbers_of(window.stride))
          .set_dilation(numbers_of(window.dilation));
      return attributes;
    };
    if (kind == GraphKind::convolution) {
      write(2,
            graph_.conv_fprop(read(0), read(1), sliding(frontend::graph::Conv_fprop_attributes())));
    } else if (kind == GraphKind::convolution_backward_input) {
      write(2,
            graph_.conv_dgrad(read(0), read(1), sliding(frontend::graph::Conv_dgrad_attributes())));
    } else {
      write(2,
            graph_.conv_wgrad(read(0), read(1), sliding(frontend::graph::Conv_wgrad_attributes())));
    }
  }

  void add(GraphKind kind, const AttentionParams& params) {
    const auto scale = static_cast<float>(params.scale);
    if (kind == GraphKind::attention) {
      frontend::graph::SDPA_attributes attributes;
      attributes.set_generate_stats(true).set_attn_scale(scale).set_causal_mask(params.causal);
      const auto [output, log_sum_exp] = graph_.sdpa(read(0), read(1), read(2), attributes);
      write(3, output);
      write(4, log_sum_exp);
      return;
    }
    frontend::graph::SDPA_backward_attributes attributes;
    attributes.set_deterministic_algorithm(true).set_attn_scale(scale).set_causal_mask(
        params.causal);
    const auto grads =
        graph_.sdpa_backward(read(0), read(1), read(2), read(3), read(4), read(5), attributes);
    for (std::size_t index = 0; index < grads.size(); ++index) write(6 + index, grads[index]);
  }

 private:
  void describe(frontend::graph::Tensor_attributes& tensor, std::size_t index) const {
    const GraphOperand& operand = operands_[index];
    tensor.set_uid(uid_of(index))
        .set_data_type(graph_type(operand.dtype))
        .set_dim(numbers_of(operand.shape))
        .set_stride(numbers_of(operand.strides));
  }

  GraphTensor read(std::size_t index) {
    frontend::graph::Tensor_attributes tensor;
    describe(tensor, index);
    return graph_.tensor(tensor);
  }

  void write(std::size_t index, const GraphTensor& tensor) const {
    describe(tensor->set_output(true), index);
  }

  Graph& graph_;
  std::span<const GraphOperand> operands_;
};

/// Null if cuDNN has no plan.
std::unique_ptr<Graph> plan(cudnnHandle_t handle, GraphKind kind, const GraphParams& params,
                            std::span<const GraphOperand> operands) {
  auto graph = std::make_unique<Graph>();
  std::visit([&](const auto& given) { GraphBuilder(*graph, operands).add(kind, given); }, params);
  if (graph->validate().is_bad() || graph->build_operation_graph(handle).is_bad() ||
      graph->create_execution_plans({frontend::HeurMode_t::A, frontend::HeurMode_t::FALLBACK})
          .is_bad()) {
    return nullptr;
  }
  using enum frontend::NumericalNote_t;
  graph->deselect_numeric_notes(
      {NONDETERMINISTIC, DOWN_CONVERT_INPUTS, REDUCED_PRECISION_REDUCTION});
  // On float32, the tensor cores round their operands to TF32.
  if (operands[0].dtype == Dtype::float32 && !tf32_allowed())
    graph->deselect_numeric_notes({TENSOR_CORE});
  if (graph->check_support(handle).is_bad() || graph->build_plans(handle).is_bad()) return nullptr;
  return graph;
}

Numbers key_of(GraphKind kind, const GraphParams& params, std::span<const GraphOperand> operands) {
  Numbers key{static_cast<int>(kind), tf32_allowed() ? 1 : 0};
  const auto append = [&](const auto& range) { key.insert(key.end(), range.begin(), range.end()); };
  if (const auto* window = std::get_if<Window>(&params)) {
    for (const Window::Pair& pair : {window->stride, window->padding, window->dilation})
      append(pair);
  } else {
    const auto& [causal, scale] = std::get<AttentionParams>(params);
    append(Numbers{causal ? 1 : 0, std::bit_cast<std::int64_t>(scale)});
  }
  for (const GraphOperand& operand : operands) {
    key.push_back(static_cast<int>(operand.dtype));
    append(operand.shape);
    append(operand.strides);
  }
  return key;
}

}  // namespace

struct Cudnn::State {
  struct Destroy {
    void operator()(cudnnHandle_t context) const { cudnnDestroy(context); }
  };

  Queue& queue;
  std::unique_ptr<std::remove_pointer_t<cudnnHandle_t>, Destroy> handle;
  std::mutex mutex;
  std::map<Numbers, std::unique_ptr<Graph>> plans;
};

Cudnn::Cudnn(Queue& queue) : state_(std::make_unique<State>(queue)) {
  const DeviceGuard guard(queue.device);
  cudnnHandle_t handle = nullptr;
  check_cudnn(cudnnCreate(&handle), "cudnnCreate");
  state_->handle.reset(handle);
  check_cudnn(cudnnSetStream(handle, queue.stream.get()), "cudnnSetStream");
}

Cudnn::~Cudnn() = default;

const Queue& Cudnn::queue() const { return state_->queue; }

bool Cudnn::run(const char* op, GraphKind kind, const GraphParams& params,
                std::span<const GraphOperand> operands) {
  std::unordered_map<std::int64_t, void*> pointers;
  std::int64_t bytes = 0;
  for (std::size_t index = 0; index < operands.size(); ++index) {
    const GraphOperand& operand = operands[index];
    if (reinterpret_cast<std::uintptr_t>(operand.data) % 16 != 0 || operand.shape.numel() == 0)
      return false;
    pointers[uid_of(index)] = operand.data;
    bytes += operand.shape.numel() * static_cast<std::int64_t>(size_of(operand.dtype));
  }

  Queue& queue = state_->queue;
  const DeviceGuard guard(queue.device);
  const std::scoped_lock lock(state_->mutex);
  const auto [entry, is_new] = state_->plans.try_emplace(key_of(kind, params, operands));
  if (is_new) entry->second = plan(state_->handle.get(), kind, params, operands);
  const Graph* graph = entry->second.get();
  if (graph == nullptr) return false;

  std::int64_t workspace_bytes = 0;
  check_frontend(graph->get_workspace_size(workspace_bytes));
  const auto workspace = queue.scratch<std::byte>(std::max<std::int64_t>(workspace_bytes, 1));
  queue.run(op, bytes, [&] {
    check_frontend(graph->execute(state_->handle.get(), pointers, workspace.get()));
  });
  return true;
}

[[gnu::visibility("default")]] void lockstep_nvidia_kernels(Queue& queue, NvidiaKernels& kernels) {
  const auto cudnn = std::make_shared<Cudnn>(queue);
  add_linear(kernels, queue);
  add_attention(kernels, cudnn);
  add_convolution(kernels, cudnn);
}

}  // namespace lockstep::detail::cuda
