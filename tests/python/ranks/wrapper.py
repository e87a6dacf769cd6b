"""Our wrapper beside one process that sees the samples of all ranks."""

import copy
import itertools
import random
import unittest

import torch
import torch.distributed as dist
from lockstep_ddp import DistributedDataParallel, Error, GroupError
from torch import nn
from torch.utils.checkpoint import checkpoint

dist.init_process_group("lockstep")
RANK, SIZE = dist.get_rank(), dist.get_world_size()


class Routed(nn.Module):
    """Which layers a pass uses, how often and under which checkpoint, follows from a seed."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(5))
        self.layers[4].weight = self.layers[0].weight

    def forward(self, seed, samples=3):
        chance = random.Random(seed)
        x = torch.randn(samples, 4, generator=torch.Generator().manual_seed(seed)).requires_grad_()
        for layer in [self.layers[1], *chance.choices(self.layers, k=chance.randrange(4))]:
            reentrant = chance.choice([None, True, False])
            x = (
                layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)
            ).tanh()
        return x.square().mean()


def gradients(module):
    return [parameter.grad for parameter in module.parameters()]


class Wrapper(unittest.TestCase):
    def wrap(self, module, **options):
        self.ddp = DistributedDataParallel(module, bucket_cap_mb=1e-4, **options)
        self.alone = copy.deepcopy(module)

    def setUp(self):
        torch.manual_seed(RANK)
        self.wrap(Routed())

    def expect(self, *steps):
        """Compares, after the reference has added what all ranks do in those steps."""
        for step, rank in itertools.product(steps, range(SIZE)):
            (self.alone(step * SIZE + rank) / SIZE).backward()
        torch.testing.assert_close(gradients(self.ddp), gradients(self.alone))

    def backward(self, step):
        self.ddp(step * SIZE + RANK).backward()

    def test_use_reuse_and_checkpoints_differ_by_rank_while_layers_freeze_and_thaw(self):
        module = Routed()
        module.layers[2].requires_grad_(False)
        self.wrap(module)
        optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (self.ddp, self.alone)]
        for step in range(60):
            for optimizer, each in zip(optimizers, (module, self.alone), strict=True):
                optimizer.zero_grad(set_to_none=step % 7 != 0)
                each.layers[2].requires_grad_(step % 10 > 4)
            self.backward(step)
            self.expect(step)
            for optimizer in optimizers:
                optimizer.step()

    def test_passes_accumulate_with_no_sync_and_without(self):
        self.backward(0)
        with self.ddp.no_sync():
            self.backward(1)
            self.backward(2)
        self.backward(3)
        self.expect(0, 1, 2, 3)

    def test_zero_grad_drops_local_sums(self):
        with self.ddp.no_sync():
            self.backward(1)
        self.ddp.zero_grad()
        self.backward(2)
        self.expect(2)

    def test_counts_give_the_mean_over_all_samples(self):
        self.ddp.backward(self.ddp(RANK, RANK) if RANK else None, RANK)
        for rank in range(1, SIZE):
            (self.alone(rank, rank) * rank / sum(range(SIZE))).backward()
        self.expect()

    def test_a_gradient_that_is_kept_outlives_its_bucket(self):
        for step in range(5):
            self.backward(step)
            kept = self.ddp.module.layers[1].weight.grad[1]
            expected = kept.clone()
            self.ddp.zero_grad()
            self.backward(step + 9)
            self.assertTrue(torch.equal(kept, expected))

    def test_a_backward_that_raises_is_heard_of_and_loses_nothing_earlier(self):
        self.backward(0)
        loss = self.ddp(5)
        if RANK == 1:
            loss.register_hook(lambda _: 1 / 0)
        with self.assertRaisesRegex(
            *((ZeroDivisionError, "") if RANK == 1 else (GroupError, "rank 1.*ZeroDivisionError"))
        ):
            loss.backward()
        self.backward(1)
        self.expect(0, 1)

    def test_a_gradient_penalty(self):
        def loss(module, rank):
            x = torch.full((2, 4), rank + 1.0, requires_grad=True)
            return torch.autograd.grad(module(x).sum(), x, create_graph=True)[0].square().sum()

        self.wrap(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
        loss(self.ddp, RANK).backward()
        sum(loss(self.alone, rank) / SIZE for rank in range(SIZE)).backward()
        self.expect()

    def test_channels_last_sparse_gradients_and_buffers(self):
        module = nn.Sequential(
            nn.Embedding(9, 2, sparse=True), nn.Conv2d(3, 3, 2), nn.BatchNorm2d(3)
        )
        self.wrap(module.to(memory_format=torch.channels_last))
        ids = [
            torch.randint(9, (2, 3, 4), generator=torch.Generator().manual_seed(rank))
            for rank in range(SIZE)
        ]
        self.ddp(ids[RANK]).sin().mean().backward()
        means = []
        for each in ids:
            self.alone[2].reset_running_stats()
            (self.alone(each).sin().mean() / SIZE).backward()
            means.append(self.alone[2].running_mean.clone())
        self.alone[0].weight.grad = self.alone[0].weight.grad.to_dense()
        self.expect()
        torch.testing.assert_close(module[2].running_mean, torch.stack(means).mean(0))
        self.assertEqual(module[2].num_batches_tracked, 1)

    def test_what_one_rank_cannot_wrap_is_an_error_on_all(self):
        module = nn.Linear(2, 2, dtype=torch.complex64 if RANK == 1 else None)
        self.assertRaisesRegex(
            Error, "complex64" if RANK == 1 else "rank 1", DistributedDataParallel, module
        )
        self.assertRaisesRegex(Error, "weight", DistributedDataParallel, nn.Linear(2, 2 + RANK))

    def test_a_wrapper_that_is_dropped_lets_go_of_its_module(self):
        module = self.ddp.module
        del self.ddp
        module(RANK).backward()
        self.alone(RANK).backward()
        torch.testing.assert_close(gradients(module), gradients(self.alone))


unittest.main(failfast=True)
