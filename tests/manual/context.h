// What the manual's snippets take for granted. They are compiled and never linked.
#pragma once

#include <iostream>
#include <utility>
#include <vector>

#include <lockstep/lockstep.h>

using namespace lockstep;

struct Net : nn::Module {
  Tensor forward(const Tensor&);
};

extern Net model, net;
extern DistributedDataParallel ddp;
extern optim::Sgd optimizer, sgd;
extern optim::Schedule schedule;
extern Group world;
extern Tensor images, labels;
extern Tensors parts;
extern std::vector<std::pair<Tensor, Tensor>> batches;
extern std::shared_ptr<train::Dataset> dataset;
extern train::Loader loader;
extern train::Options options;
extern std::int64_t batch_size, first_step, step, steps;
extern std::uint64_t seed;
extern double best_loss, loss;

Tensor mean_loss(const Tensor&);
double token_count(const Tensor&);
std::pair<Tensor, Tensor> part_of_this_steps_batch(int shard, int shards);
void train_on(const train::Batch&);
