// Repeats the calls that replay.py has written, through Lockstep's public interface alone.
//
//   opinfo_driver FOLDER FIRST
//
// FOLDER holds calls.json and inputs.safetensors. A call is a list of steps, each of which appends
// its results to the call's registers. For each call from number FIRST on, standard output gets a
// line of JSON, and then the bytes of the tensors that the line lists.
#include <algorithm>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <numeric>
#include <string>
#include <vector>

#include <lockstep/lockstep.h>

#include "ops.h"

namespace lockstep::opinfo {
namespace {

using Arrays = std::map<std::string, Array>;

/// A copy of `values` with these strides, or with the nearest that slices of a larger array have.
/// The gaps hold a value that would be noticed.
Array laid_out(const Array& values, const Shape& strides, int64_t offset) {
  if (values.numel() == 0 || values.dim() == 0) return values.clone();
  Array distinct = values;
  for (int dim = 0; dim < values.dim(); ++dim) {
    if (strides[dim] == 0) distinct = distinct.slice(dim, 0, 1);
  }
  const auto stride = [&](int64_t dim) { return distinct.shape()[dim] > 1 ? strides[dim] : 0; };
  std::vector<int64_t> order(values.dim());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {},
                           [&](int64_t dim) { return stride(dim) ? -stride(dim) : INT64_MIN; });
  distinct = distinct.permute(Shape(order));

  const int last = values.dim() - 1;
  const int64_t step = std::max<int64_t>(stride(order[last]), 1);
  Shape room = distinct.shape().with(last, (distinct.size(last) - 1) * step + 1);
  for (int64_t dim = last, pitch = 1; dim > 0; pitch *= room[dim--]) {
    room[dim] = std::max(room[dim], (stride(order[dim - 1]) + pitch - 1) / pitch);
  }
  Array view = Array::full({offset + room.numel()}, 77, values.dtype());
  view = view.slice(0, offset, view.numel()).reshape(room).slice(last, 0, room[last], step);
  for (int dim = 0; dim <= last; ++dim) view = view.slice(dim, 0, distinct.size(dim));
  view.copy_(distinct);

  Shape back(order);
  for (int dim = 0; dim <= last; ++dim) back[order[dim]] = dim;
  return view.permute(back).expand(values.shape());
}

Tensor input(const Arg& a, const Arrays& inputs) {
  const Shape shape = a["shape"].shape();
  const int64_t first = a["first"].integer();
  const Array values = inputs.at(a["dtype"].text()).slice(0, first, first + shape.numel());
  return Tensor(laid_out(values.reshape(shape), a["strides"].shape(), a["offset"].integer()))
      .requires_grad_(a["requires_grad"].flag());
}

/// The same as cotangent() in tensors.py.
Tensor cotangent(const Tensor& output) {
  std::vector<float> values(output.numel());
  for (int64_t i = 0; i < output.numel(); ++i) values[i] = (i * 37 % 101 - 17.5F) / 32;
  return Tensor(Array::from_vector(values, output.shape()).to(output.dtype()));
}

/// `make_input` is given the arguments of each step that is an input.
Tensors run_steps(const json& call, auto make_input) {
  Tensors registers;
  for (const json& step : call["steps"]) {
    const Arg a{"", step["args"], registers};
    if (step["op"] == "input") {
      registers.push_back(make_input(a, registers.size()));
      continue;
    }
    const GradMode mode(step["records"]);
    const Table& table = nn_ops().contains(step["op"]) ? nn_ops() : tensor_ops();
    const Tensors made = table.at(step["op"])(a).tensors;
    registers.insert(registers.end(), made.begin(), made.end());
  }
  return registers;
}

/// The seconds of the fastest of several forward and backward passes.
double fastest_time(const json& call, const Arrays& inputs) {
  std::map<std::size_t, Tensor> made;
  Tensors leaves;
  const auto roots = [&] {
    const Tensors registers = run_steps(call, [&](const Arg& a, std::size_t number) {
      if (made.contains(number)) return made[number];
      made[number] = input(a, inputs);
      if (made[number].requires_grad()) leaves.push_back(made[number]);
      return made[number];
    });
    Tensors chosen;
    for (const std::size_t number : call["roots"]) chosen.push_back(registers.at(number));
    return chosen;
  };
  Tensors seeds = roots();
  for (Tensor& seed : seeds) seed = seed.detach() + 1;
  std::vector<double> times;
  while (times.size() < 3 || std::reduce(times.begin(), times.end()) < call["seconds"]) {
    const auto began = std::chrono::steady_clock::now();
    if (const Tensors outputs = roots(); !outputs.empty())
      grad(outputs, leaves, {.grad_outputs = seeds});
    times.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count());
  }
  return std::ranges::min(times);
}

/// The outputs, the gradients of the inputs, and those inputs that were changed.
Arrays run(const json& call, const Arrays& inputs) {
  std::map<std::size_t, std::uint64_t> versions;
  const Tensors registers = run_steps(call, [&](const Arg& a, std::size_t number) {
    Tensor x = input(a, inputs);
    versions[number] = Array(x).version();
    return x;
  });

  Arrays results;
  for (const std::size_t number : call["outputs"]) {
    if (number < registers.size()) results["value " + std::to_string(number)] = registers[number];
  }
  std::size_t left = call["roots"].size();
  for (const std::size_t number : call["roots"]) {
    const Tensor& root = registers.at(number);
    root.backward(cotangent(root), {.retain_graph = --left > 0});
  }
  for (const auto& [number, version] : versions) {
    const Tensor& x = registers[number];
    if (Array(x).version() != version) results["value " + std::to_string(number)] = x;
    if (x.is_leaf() && x.grad().defined()) results["gradient " + std::to_string(number)] = x.grad();
  }
  return results;
}

void answer(const json& call, const Arrays& inputs) {
  json line{{"tensors", json::array()}};
  std::string bytes;
  try {
    const bool is_timed = call["seconds"] > 0;
    if (is_timed) line["seconds"] = fastest_time(call, inputs);
    for (const auto& [name, array] : is_timed ? Arrays() : run(call, inputs)) {
      line["tensors"].push_back({name, to_string(array.dtype()), array.shape()});
      if (array.numel() > 0) bytes.append(array.contiguous().data<char>(), array.nbytes());
    }
  } catch (const Inexpressible& error) {
    line["inexpressible"] = error.what();
  } catch (const Error& error) {
    line["refused"] = error.what();
  } catch (const std::exception& error) {
    line["crash"] = std::string("an exception that is no lockstep::Error: ") + error.what();
  }
  line["bytes"] = bytes.size();
  std::cout << line << '\n' << bytes << std::flush;
}

}  // namespace
}  // namespace lockstep::opinfo

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: opinfo_driver FOLDER FIRST\n";
    return 2;
  }
  std::ios::sync_with_stdio(false);
  lockstep::set_num_threads(1);
  const std::filesystem::path folder = argv[1];
  const auto inputs = lockstep::load_safetensors(folder / "inputs.safetensors");
  const auto calls = nlohmann::json::parse(std::ifstream(folder / "calls.json"));
  for (std::size_t index = std::stoul(argv[2]); index < calls.size(); ++index) {
    lockstep::opinfo::answer(calls[index], inputs);
  }
} catch (const std::exception& error) {
  std::cerr << "opinfo_driver: " << error.what() << '\n';
  return 2;
}
