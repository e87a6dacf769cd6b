// Einstein summation, by batched matrix products.
//
// Each operand first loses its repeated labels, as diagonals, and its broadcast dimensions. The
// operands are then contracted from left to right. For a pair, the labels fall into four groups:
// batch, left, summed and right. Each group is merged into one dimension, and one matmul does the
// rest.
#include <algorithm>
#include <cctype>
#include <map>
#include <string>

#include <lockstep/autograd/ops/support.h>

namespace lockstep {

using namespace detail;

namespace {

/// A tensor with one label for each dimension. Those of an ellipsis are digits, counted from its
/// end.
struct Term {
  int dim_of(char label) const { return static_cast<int>(labels.find(label)); }

  Tensor tensor;
  std::string labels;
};

bool has_label(std::string_view labels, char label) {
  return labels.find(label) != std::string::npos;
}

std::string labels_where(std::string labels, auto is_kept) {
  std::erase_if(labels, std::not_fn(is_kept));
  return labels;
}

std::string ellipsis_labels(std::size_t count) {
  std::string labels;
  while (count > 0) labels += static_cast<char>('0' + --count);
  return labels;
}

class Contraction {
 public:
  Contraction(std::string_view equation, const Tensors& operands) : equation_(equation) {
    std::string text(equation);
    std::erase(text, ' ');
    const std::size_t arrow = text.find("->");
    const std::string inputs = text.substr(0, arrow);
    if (std::ranges::count(inputs, ',') + 1 != std::ssize(operands)) {
      refuse(fmt::format("it does not describe {} operands", operands.size()));
    }
    std::size_t begin = 0;
    for (const Tensor& operand : operands) {
      const std::size_t end = inputs.find(',', begin);
      add_operand(operand, inputs.substr(begin, end - begin));
      begin = end + 1;
    }
    output_ = arrow == std::string::npos ? implicit_output(inputs)
                                         : expanded(text.substr(arrow + 2), ellipsis_dims_);
    for (const char label : output_) {
      if (sizes_.contains(label) && std::ranges::count(output_, label) == 1) continue;
      refuse(fmt::format("the output's label '{}' is repeated, or is in no operand", label));
    }
  }

  Tensor result() const {
    Term total = without_broadcasts(terms_[0]);
    for (std::size_t next = 1; next < terms_.size(); ++next) {
      std::string needed = output_;
      for (std::size_t later = next + 1; later < terms_.size(); ++later)
        needed += terms_[later].labels;
      total = contract(total, without_broadcasts(terms_[next]), needed);
    }
    return arranged(summed_but_for(total, output_), output_);
  }

 private:
  [[noreturn]] void refuse(const std::string& reason) const {
    fail("einsum: in \"{}\", {}", equation_, reason);
  }

  /// The labels of one side, with `count` in place of its ellipsis.
  std::string expanded(std::string labels, std::size_t count) const {
    const std::size_t dots = labels.find("...");
    if (dots != std::string::npos) labels.erase(dots, 3);
    for (const char label : labels) {
      if (std::isalpha(static_cast<unsigned char>(label)) == 0) refuse("a label is not a letter");
    }
    return dots == std::string::npos ? labels : labels.insert(dots, ellipsis_labels(count));
  }

  void add_operand(const Tensor& operand, const std::string& given) {
    require_defined("einsum", operand);
    const std::size_t dims = operand.shape().size();
    const std::size_t spare = dims - std::min(dims, expanded(given, 0).size());
    Term term{operand, expanded(given, spare)};
    if (term.labels.size() != dims)
      refuse(fmt::format("\"{}\" does not fit shape {}", given, operand.shape()));
    ellipsis_dims_ = std::max(ellipsis_dims_, spare);
    for (std::size_t dim = 0; dim < dims; ++dim) {
      const std::int64_t size = operand.shape()[dim];
      std::int64_t& known = sizes_.try_emplace(term.labels[dim], size).first->second;
      const bool is_repeat = term.labels.find(term.labels[dim]) < dim;
      if (is_repeat ? size != operand.size(term.dim_of(term.labels[dim]))
                    : size != known && size != 1 && known != 1) {
        refuse(
            fmt::format("dimension {} of shape {} must have size {}", dim, operand.shape(), known));
      }
      if (size != 1) known = size;
    }
    terms_.push_back(diagonals_of(term));
  }

  static Term diagonals_of(Term term) {
    for (const char label : std::string(term.labels)) {
      const std::size_t first = term.labels.find(label);
      const std::size_t last = term.labels.rfind(label);
      if (first == last) continue;
      term.tensor = term.tensor.diagonal(0, static_cast<int>(first), static_cast<int>(last));
      term.labels.erase(last, 1).erase(first, 1) += label;
    }
    return term;
  }

  /// The ellipsis, and then the labels that occur once, in alphabetical order.
  std::string implicit_output(const std::string& inputs) const {
    std::string labels = ellipsis_labels(ellipsis_dims_);
    for (const auto& [label, size] : sizes_) {
      if (std::ranges::count(inputs, label) == 1) labels += label;
    }
    return labels;
  }

  Term without_broadcasts(Term term) const {
    for (int dim = term.tensor.dim(); dim-- > 0;) {
      if (term.tensor.size(dim) == sizes_.at(term.labels[dim])) continue;
      term.tensor = term.tensor.squeeze(dim);
      term.labels.erase(dim, 1);
    }
    return term;
  }

  static Term summed_but_for(const Term& term, const std::string& kept) {
    Shape dims;
    for (const char label : term.labels) {
      if (!has_label(kept, label)) dims.push_back(term.dim_of(label));
    }
    if (dims.empty()) return term;
    return {term.tensor.sum(dims),
            labels_where(term.labels, [&](char label) { return has_label(kept, label); })};
  }

  static Tensor arranged(const Term& term, const std::string& order) {
    Shape dims;
    for (const char label : order) dims.push_back(term.dim_of(label));
    return term.tensor.permute(dims);
  }

  Shape shape_of(const std::string& labels) const {
    Shape shape;
    for (const char label : labels) shape.push_back(sizes_.at(label));
    return shape;
  }

  Term contract(Term a, Term b, const std::string& needed) const {
    a = summed_but_for(a, needed + b.labels);
    b = summed_but_for(b, needed + a.labels);
    const auto in_b = [&](char label) { return has_label(b.labels, label); };
    const auto is_needed = [&](char label) { return has_label(needed, label); };
    const std::string shared = labels_where(a.labels, in_b);
    const std::string batch = labels_where(shared, is_needed);
    const std::string summed = labels_where(shared, std::not_fn(is_needed));
    const std::string left = labels_where(a.labels, std::not_fn(in_b));
    const std::string right =
        labels_where(b.labels, [&](char label) { return !has_label(shared, label); });
    const auto matrices = [&](const Term& term, const std::string& rows,
                              const std::string& columns) {
      return arranged(term, batch + rows + columns)
          .reshape({shape_of(batch).numel(), shape_of(rows).numel(), shape_of(columns).numel()});
    };
    const Tensor x = matrices(a, left, summed);
    const Tensor y = matrices(b, summed, right);
    const auto product = [&] {
      if (summed.empty()) return x * y;
      // matmul takes no integers.
      return is_floating(x.dtype()) ? matmul(x, y) : (x.unsqueeze(3) * y.unsqueeze(1)).sum(2);
    };
    const std::string labels = batch + left + right;
    return {product().reshape(shape_of(labels)), labels};
  }

  std::string_view equation_;
  std::vector<Term> terms_;
  std::map<char, std::int64_t> sizes_;
  std::size_t ellipsis_dims_ = 0;
  std::string output_;
};

}  // namespace

Tensor einsum(std::string_view equation, const Tensors& operands) {
  return Contraction(equation, operands).result();
}

}  // namespace lockstep
