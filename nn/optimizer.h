#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include <lockstep/autograd/tensor.h>

namespace lockstep::detail {
class Shard;
class UpdateBatch;
}  // namespace lockstep::detail

namespace lockstep::optim {

/// Holds parameters in groups, and what is remembered about each. To write an optimizer, derive
/// from it and say in update() how one parameter takes one step.
///
/// Mixed precision: a 16-bit parameter is updated through float32 master weights, so that steps too
/// small for 16 bits still add up. The master weights are part of state_dict(), and follow any
/// change to the parameter.
class Optimizer {
 public:
  virtual ~Optimizer();

  /// Updates each parameter that has a gradient. It is an error, and nothing changes, if
  /// DistributedDataParallel has yet to synchronise one of them.
  void step();
  void zero_grad();

  /// Sets the rate of the first group, and the others keep their proportion to it. A group that was
  /// given a rate of 0 is frozen and stays at 0, unless all are. If the first group starts frozen,
  /// the first that does not takes its place.
  void set_lr(double);
  /// Sets one group's rate, and with it that group's proportion. 0 freezes the group.
  void set_lr(std::size_t group, double);
  double lr(std::size_t group = 0) const;
  /// The rate that set_lr(double) replaces. It is lr(), unless the first group is frozen.
  double reference_lr() const { return reference_lr_; }
  Tensors parameters() const;

  /// What is remembered about each parameter, by its position. The arrays share the optimizer's
  /// memory. Rates and options are left out, so a resumed run follows those that it was given.
  /// Override both if your optimizer remembers anything outside Update::state. train::SavedState
  /// adds the parameters' names, and matches by those.
  virtual std::map<std::string, Array> state_dict() const;
  /// Copies in, onto each parameter's device. If anything does not fit, it changes nothing.
  virtual void load_state_dict(const std::map<std::string, Array>&);

 protected:
  struct Update {
    const Tensor& parameter;
    const Tensor& grad;
    std::size_t group;  ///< Numbered from 0, in the order of add_group().
    double lr;
    std::int64_t step;                     ///< 1 the first time that this parameter is updated.
    std::map<std::string, Tensor>& state;  ///< This parameter's own. Empty at first.
  };

  Optimizer(Tensors parameters, double lr);
  Optimizer(Optimizer&&) noexcept;
  Optimizer& operator=(Optimizer&&) noexcept;

  void add_group(Tensors parameters, double lr);
  /// Runs with recording off. For the length of the call, a 16-bit parameter shows its float32
  /// master weights, and the gradient is float32 too.
  virtual void update(const Update&) = 0;
  /// Calls update() in that way. To do without master weights, override it to call update() alone.
  virtual void update_through_master(const Update&);
  virtual void finish_step() {}  ///< After the last update() of a step.
  /// Goes into state_dict(), so that an optimizer of another kind refuses it.
  virtual std::string kind() const { return "custom"; }

 private:
  friend class detail::UpdateBatch;

  struct Member {
    Tensor parameter;
    std::size_t group;
    std::int64_t steps = 0;
    std::map<std::string, Tensor> state;
  };
  struct Rate {
    double lr = 0;
    double proportion = 1;  ///< lr / reference_lr_, as of the last time that neither was 0.
    bool is_frozen = true;
  };

  void require_group(const char* op, std::size_t) const;
  void update_members();
  /// Whether update() may be given one rank's slice of a fully sharded parameter, and so keep state
  /// for that slice alone. Otherwise it gets the whole, which is gathered for it.
  virtual bool takes_parameter_slices() const;
  /// Null unless the member is updated in slices.
  detail::Shard* shard_to_update(const Member&) const;

  std::vector<Member> members_;
  std::vector<Rate> rates_;
  double reference_lr_ = 0;
  /// The reference rate as it was given. It stands in while a schedule has that rate at 0.
  double given_reference_lr_ = 0;
  detail::UpdateBatch* batch_ = nullptr;
};

struct SgdOptions {
  double lr = 1e-3;
  double momentum = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

class Sgd : public Optimizer {
 public:
  using Options = SgdOptions;
  static constexpr bool is_element_wise = true;  ///< So it can be Sharded.

  Sgd(Tensors parameters, SgdOptions = {});
  void add_group(Tensors parameters, SgdOptions);

 protected:
  void update(const Update&) override;
  std::string kind() const override { return "Sgd"; }

 private:
  std::vector<SgdOptions> options_;
};

struct AdamOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;  ///< An L2 penalty, which is added to the gradient.
};

class Adam : public Optimizer {
 public:
  using Options = AdamOptions;
  static constexpr bool is_element_wise = true;

  Adam(Tensors parameters, AdamOptions = {});
  void add_group(Tensors parameters, AdamOptions);

 protected:
  void update(const Update&) override;
  std::string kind() const override { return "Adam"; }

 private:
  std::vector<AdamOptions> options_;
};

struct AdamWOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;  ///< Decoupled: it shrinks the weight directly.
};

class AdamW : public Optimizer {
 public:
  using Options = AdamWOptions;
  static constexpr bool is_element_wise = true;

  AdamW(Tensors parameters, AdamWOptions = {});
  void add_group(Tensors parameters, AdamWOptions);

 protected:
  void update(const Update&) override;
  std::string kind() const override { return "AdamW"; }

 private:
  std::vector<AdamWOptions> options_;
};

struct RMSpropOptions {
  double lr = 1e-2;
  double alpha = 0.99;
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
  bool centered = false;
};

class RMSprop : public Optimizer {
 public:
  using Options = RMSpropOptions;
  static constexpr bool is_element_wise = true;

  RMSprop(Tensors parameters, RMSpropOptions = {});
  void add_group(Tensors parameters, RMSpropOptions);

 protected:
  void update(const Update&) override;
  std::string kind() const override { return "RMSprop"; }

 private:
  std::vector<RMSpropOptions> options_;
};

struct MuonOptions {
  double lr = 1e-3;
  double weight_decay = 0.1;  ///< Decoupled.
  double momentum = 0.95;
  bool nesterov = true;
  int ns_steps = 5;  ///< Newton-Schulz iterations.
  /// Scale each step to the size that AdamW's would have, so that its rate can be reused.
  bool match_rms_adamw = false;
};

/// Momentum that is orthogonalised before each step. It takes only matrices, and is meant for those
/// of hidden layers. Give the other parameters to an AdamW.
class Muon : public Optimizer {
 public:
  using Options = MuonOptions;

  Muon(Tensors parameters, MuonOptions = {});
  void add_group(Tensors parameters, MuonOptions);

 protected:
  void update(const Update&) override;
  std::string kind() const override { return "Muon"; }

 private:
  std::vector<MuonOptions> options_;
};

}  // namespace lockstep::optim
