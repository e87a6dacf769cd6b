// Group norm, sample by sample so that the second pass finds its data in the cache. A sample is
// [channels, positions], and keeps its layout: either dimension may be the contiguous one.
#include <cmath>
#include <vector>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/access.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/cpu/kernels.h>
#include <lockstep/array/cpu/lanes.h>
#include <lockstep/array/cpu/parallel.h>

namespace lockstep::detail::cpu {
namespace {

bool has_channels_last(const Array& samples) {
  return samples.stride(-2) == 1 && samples.stride(-1) != 1;
}

template <class T>
Array as_array(std::vector<T>& values) {
  return Array::wrap(values.data(), {std::ssize(values)}, dtype_of<T>());
}

/// Kernels::batch_norm_sums for a sample.
template <class T>
std::vector<T> channel_sums(const Array& x, std::vector<T>& centres, const Array& y) {
  const std::int64_t channels = x.size(0);
  std::vector<T> sums(2 * channels);
  if (has_channels_last(x)) {
    CpuKernels().batch_norm_sums(x.transpose(0, 1), as_array(centres),
                                 y.defined() ? y.transpose(0, 1) : y, Output(as_array(sums)));
    return sums;
  }
  const T* factors = y.defined() ? y.data<T>() : nullptr;
  for_each_item(channels, x.size(1),
                [=, n = x.size(1), pitch = x.stride(0), xs = x.data<T>(), centre = centres.data(),
                 out = sums.data()](std::int64_t channel) {
                  const auto deviation = [row = xs + channel * pitch, from = centre[channel]](
                                             std::int64_t i) { return row[i] - from; };
                  const auto sum_both = [&](auto factor) {
                    out[channel] = static_cast<T>(sum_in_lanes<T>(n, factor));
                    out[channels + channel] = static_cast<T>(sum_in_lanes<T>(
                        n, [&](std::int64_t i) { return factor(i) * deviation(i); }));
                  };
                  if (factors == nullptr) return sum_both(deviation);
                  sum_both([row = factors + channel * pitch](std::int64_t i) { return row[i]; });
                });
  return sums;
}

/// The coefficients of Kernels::batch_norm_affine.
template <class T>
struct ChannelMap {
  explicit ChannelMap(std::int64_t channels)
      : centres(channels), scales(channels), shifts(channels), y_scales(channels) {}

  void apply(const Array& x, const Array& y, const Array& output) {
    if (has_channels_last(x)) {
      return CpuKernels().batch_norm_affine(x.transpose(0, 1), as_array(centres), as_array(scales),
                                            as_array(shifts), y.defined() ? y.transpose(0, 1) : y,
                                            as_array(y_scales), Output(output.transpose(0, 1)));
    }
    const T* ys = y.defined() ? y.data<T>() : nullptr;
    for_each_item(
        x.size(0), x.size(1),
        [=, this, n = x.size(1), xs = x.data<T>(), out = output.data<T>()](std::int64_t channel) {
          const auto affine = [=, centre = centres[channel], scale = scales[channel],
                               shift = shifts[channel]](std::int64_t i) {
            return (xs[i] - centre) * scale + shift;
          };
          const T y_scale = y_scales[channel];
          const std::int64_t end = (channel + 1) * n;
          for (std::int64_t i = channel * n; ys == nullptr && i < end; ++i) out[i] = affine(i);
          for (std::int64_t i = channel * n; ys != nullptr && i < end; ++i)
            out[i] = affine(i) + ys[i] * y_scale;
        });
  }

  std::vector<T> centres;
  std::vector<T> scales;
  std::vector<T> shifts;
  std::vector<T> y_scales;
};

/// The channels of a sample, and the means over each group of them.
template <class T>
class ChannelGroups {
 public:
  ChannelGroups(const GroupNormParams& params, const Array& sample, const Array& weight)
      : channels(sample.size(0)),
        size_(channels / params.groups),
        weight_(weight.defined() ? weight.data<T>() : nullptr) {}

  std::int64_t group_of(std::int64_t channel) const { return channel / size_; }
  T weight(std::int64_t channel) const { return weight_ != nullptr ? weight_[channel] : 1; }

  /// sum_of(channel) is a sum over `positions`.
  template <class Sum>
  std::vector<double> means(std::int64_t positions, Sum sum_of) const {
    std::vector<double> found(channels / size_);
    for (std::int64_t channel = 0; channel < channels; ++channel)
      found[group_of(channel)] += sum_of(channel);
    for (double& mean : found) mean /= static_cast<double>(size_ * positions);
    return found;
  }

  std::int64_t channels;

 private:
  std::int64_t size_;
  const T* weight_;
};

/// One pass gives both moments about a guess at the mean, as in composite::batch_norm().
template <class T>
void normalize_sample(const GroupNormParams& params, const Array& x, const Array& weight,
                      const T* bias, T* statistics, const Array& output) {
  const ChannelGroups<T> groups(params, x, weight);
  const std::int64_t channels = groups.channels;
  ChannelMap<T> map(channels);
  const Array start = x.slice(1, 0, std::max<std::int64_t>(divide_up(x.size(1), 16), 64));
  std::vector<T> sums = channel_sums(start, map.centres, {});
  const auto first_sum = [&](std::int64_t channel) { return sums[channel]; };
  const std::vector<double> guesses = groups.means(start.size(1), first_sum);
  for (std::int64_t c = 0; c < channels; ++c)
    map.centres[c] = static_cast<T>(guesses[groups.group_of(c)]);

  sums = channel_sums(x, map.centres, {});
  const std::vector<double> misses = groups.means(x.size(1), first_sum);
  const std::vector<double> squares =
      groups.means(x.size(1), [&](std::int64_t c) { return sums[channels + c]; });
  for (std::int64_t c = 0; c < channels; ++c) {
    const std::int64_t group = groups.group_of(c);
    const double variance = functor::Relu::of(squares[group] - misses[group] * misses[group]);
    statistics[2 * group] = map.centres[c] = static_cast<T>(map.centres[c] + misses[group]);
    statistics[2 * group + 1] = static_cast<T>(1 / std::sqrt(variance + params.eps));
    map.scales[c] = statistics[2 * group + 1] * groups.weight(c);
    map.shifts[c] = bias != nullptr ? bias[c] : 0;
  }
  map.apply(x, {}, output);
}

/// With x normalised and g = grad weight, it is (g - mean(g) - x mean(g x)) / deviation. `shares`
/// gets the sample's terms of the gradients of the bias and of the weight.
template <class T>
void sample_gradient(const GroupNormParams& params, const Array& grad, const Array& x,
                     const Array& weight, const T* statistics, T* shares, const Array& output) {
  const ChannelGroups<T> groups(params, x, weight);
  const std::int64_t channels = groups.channels;
  const auto inverse_deviation = [&](std::int64_t c) {
    return statistics[2 * groups.group_of(c) + 1];
  };
  ChannelMap<T> map(channels);
  for (std::int64_t c = 0; c < channels; ++c) map.centres[c] = statistics[2 * groups.group_of(c)];
  std::ranges::copy(channel_sums(x, map.centres, grad), shares);
  for (std::int64_t c = 0; c < channels; ++c) shares[channels + c] *= inverse_deviation(c);

  const auto weighted_means = [&](const T* sums) {
    return groups.means(x.size(1), [&](std::int64_t c) { return sums[c] * groups.weight(c); });
  };
  const std::vector<double> shifts = weighted_means(shares);
  const std::vector<double> slopes = weighted_means(shares + channels);
  for (std::int64_t c = 0; c < channels; ++c) {
    map.shifts[c] = static_cast<T>(-shifts[groups.group_of(c)] * inverse_deviation(c));
    map.scales[c] =
        static_cast<T>(-slopes[groups.group_of(c)] * inverse_deviation(c) * inverse_deviation(c));
    map.y_scales[c] = groups.weight(c) * inverse_deviation(c);
  }
  map.apply(x, grad, output);
}

/// With fewer samples than threads, the threads divide each sample instead.
template <class Body>
void for_each_sample(const Array& input, const Body& body) {
  const std::int64_t count = input.size(0);
  parallel_for(count, count < team_size() ? count : grain_for(input.numel() / count),
               [&](std::int64_t begin, std::int64_t end) {
                 for_real(input.dtype(), [&]<class T>() {
                   for (std::int64_t sample = begin; sample < end; ++sample)
                     body.template operator()<T>(sample);
                 });
               });
}

void normalize_samples(const GroupNormParams& params, const Array& input, const Array& weight,
                       const Array& bias, const Output& statistics, const Output& output) {
  for_each_sample(input, [&]<class T>(std::int64_t sample) {
    normalize_sample<T>(
        params, input.select(0, sample), weight, bias.defined() ? bias.data<T>() : nullptr,
        statistics.data<T>() + 2 * params.groups * sample, output.select(0, sample));
  });
}

void sample_gradients(const GroupNormParams& params, const Array& grad, const Array& input,
                      const Array& weight, const Array& statistics, const Output& shares,
                      const Output& output) {
  for_each_sample(input, [&]<class T>(std::int64_t sample) {
    sample_gradient<T>(params, grad.select(0, sample), input.select(0, sample), weight,
                       statistics.data<T>() + 2 * params.groups * sample,
                       shares.select(0, sample).data<T>(), output.select(0, sample));
  });
}

/// `samples` without gaps, and with the channels last if `model` has them last.
Array laid_out_like(const Array& model, const Array& samples) {
  return has_channels_last(model) ? samples.transpose(1, 2).contiguous().transpose(1, 2)
                                  : samples.contiguous();
}

}  // namespace

void offer_group_norm(OpKernels& kernels) {
  kernels.group_norm.offer([](const char* op, const GroupNormParams& params, const Array& given,
                              const Array& weight, const Array& bias) -> std::optional<Forward> {
    if (given.numel() == 0 || given.size(2) == 1) return std::nullopt;
    const Array input = laid_out_like(given, given);
    Forward result{empty_like(input, input.dtype()),
                   empty_beside(input, {input.size(0) * params.groups, 2})};
    launch(op, normalize_samples, params, input, weight, bias, Output(result.saved),
           Output(result.output));
    return result;
  });
  kernels.group_norm_backward.offer([](const char* op, const GroupNormParams& params,
                                       const Array& grad, const Array& given, const Array& weight,
                                       const Array& statistics) -> std::optional<GroupNormGrads> {
    if (given.numel() == 0 || given.size(2) == 1) return std::nullopt;
    const Array input = laid_out_like(given, given);
    const Output input_grad(empty_like(input, input.dtype()));
    const Output shares(empty_beside(input, {input.size(0), 2, input.size(1)}));
    launch(op, sample_gradients, params, laid_out_like(input, grad), input, weight, statistics,
           shares, input_grad);
    const Array sums = reduce(op, Reduce::sum, shares, {0}).select(0, 0);
    return GroupNormGrads{input_grad, {sums.select(0, 1), sums.select(0, 0)}};
  });
}

}  // namespace lockstep::detail::cpu
