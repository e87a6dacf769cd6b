"""Each collective runs over Lockstep and over Gloo, on the same inputs."""

import itertools
import time
import unittest

import torch
import torch.distributed as dist
from lockstep_ddp import GroupError
from torch.distributed import ReduceOp

dist.init_process_group("lockstep")
RANK, SIZE = dist.get_rank(), dist.get_world_size()
LAST = SIZE - 1
GLOO = dist.new_group(backend="gloo")
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int32, torch.int64)
SHAPES = ((), (0,), (5,), (3, 4), (300_001,))


def values(shape, dtype, seed=0):
    generator = torch.Generator().manual_seed(RANK + 10 * seed)
    return torch.randint(0, 2 if dtype == torch.bool else 5, shape, generator=generator).to(dtype)


def several(shape, dtype):
    return [values(shape, dtype, seed) for seed in range(SIZE)]


class Collectives(unittest.TestCase):
    def compare(
        self, make, call, dtypes=FLOATS + INTEGERS, shapes=SHAPES, result=lambda made: made
    ):
        """`make` gives the tensors that `call` takes first."""
        for dtype, shape, is_async in itertools.product(dtypes, shapes, (False, True)):
            ours, theirs = make(shape, dtype), make(shape, dtype)
            work = call(*ours, group=None, async_op=is_async)
            call(*theirs, group=GLOO)
            if is_async:
                work.wait()
            torch.testing.assert_close(result(ours), result(theirs), rtol=0, atol=0)

    def test_all_reduce_and_reduce(self):
        one = lambda *kind: [values(*kind)]  # noqa: E731
        for op in (ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.PRODUCT):
            self.compare(one, lambda x, op=op, **k: dist.all_reduce(x, op, **k))
            self.compare(
                one,
                lambda x, op=op, **k: dist.reduce(x, LAST, op, **k),
                result=lambda x: x if RANK == LAST else [],
            )
        for op in (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR):
            self.compare(one, lambda x, op=op, **k: dist.all_reduce(x, op, **k), INTEGERS)
        self.compare(one, dist.all_reduce, [torch.complex64])
        self.compare(one, lambda x, **k: dist.all_reduce(x, ReduceOp.MAX, **k), [torch.bool])
        sparse = lambda *kind: [values(*kind).to_sparse(1)]  # noqa: E731
        self.compare(sparse, dist.all_reduce, [torch.float32], [(6, 2)], lambda x: x[0].to_dense())

    def test_a_mean_of_a_strided_parameter(self):
        weight = torch.nn.Parameter(torch.full((4, 6), float(RANK)))
        dist.all_reduce(weight[:, ::2], ReduceOp.AVG, async_op=True).wait()
        self.assertEqual(weight[3, :2].tolist(), [LAST / 2, RANK])

    def test_broadcast(self):
        kinds = (*FLOATS, *INTEGERS, torch.bool, torch.complex64)
        self.compare(
            lambda *kind: [values(*kind)], lambda x, **k: dist.broadcast(x, LAST, **k), kinds
        )

    def test_gathers_and_scatters(self):
        def make(*kind):
            return several(*kind), values(*kind, seed=7)

        at_root = lambda parts: parts if RANK == LAST else None  # noqa: E731
        self.compare(make, dist.all_gather)
        self.compare(make, lambda xs, x, **k: dist.gather(x, at_root(xs), LAST, **k))
        self.compare(make, lambda xs, x, **k: dist.scatter(x, at_root(xs), LAST, **k))
        self.compare(
            make, lambda xs, x, **k: dist.reduce_scatter(x, xs, **k), result=lambda x: x[1]
        )

    def test_those_of_one_tensor(self):
        def make(*kind):
            return torch.cat(several(*kind)), values(*kind, seed=7)

        self.compare(make, dist.all_gather_single, shapes=SHAPES[2:])
        self.compare(
            make,
            lambda xs, x, **k: dist.reduce_scatter_single(x, xs, **k),
            shapes=SHAPES[2:],
            result=lambda x: x[1],
        )

    def test_all_to_all(self):
        sending, receiving = list(range(SIZE)), [RANK] * SIZE

        def uneven(shape, dtype):
            return values((sum(receiving), *shape), dtype), values((sum(sending), *shape), dtype)

        self.compare(
            uneven,
            lambda y, x, **k: dist.all_to_all_single(y, x, receiving, sending, **k),
            shapes=[(), (3,)],
        )
        self.compare(
            lambda shape, dtype: [values((SIZE, *shape), dtype, seed) for seed in (0, 1)],
            dist.all_to_all_single,
            shapes=SHAPES[2:],
        )
        outputs = [torch.zeros(2) for _ in range(SIZE)]
        dist.all_to_all(outputs, [torch.tensor([RANK, to + 0.0]) for to in range(SIZE)])
        self.assertEqual(
            [each.tolist() for each in outputs], [[rank, RANK] for rank in range(SIZE)]
        )

    def test_objects(self):
        gathered = [None] * SIZE
        dist.all_gather_object(gathered, "x" * RANK)
        self.assertEqual(gathered, ["x" * rank for rank in range(SIZE)])

    def test_sends_cross_and_are_matched_by_tag(self):
        after, before = (RANK + 1) % SIZE, (RANK - 1) % SIZE
        results = []
        for group in (None, GLOO):
            sent = [values((300_000,), torch.float32, tag) for tag in (0, 1)]
            got = [torch.zeros(300_000) for _ in sent]
            works = [dist.isend(sent[tag], after, group, tag) for tag in (0, 1)]
            works += [dist.irecv(got[tag], before, group, tag) for tag in (1, 0)]
            for work in works:
                work.wait()
            results.append(got)
        torch.testing.assert_close(*results, rtol=0, atol=0)

    def test_a_receive_names_its_sender_and_refuses_another_size(self):
        if RANK == LAST:
            for length in (2, 1, 3):
                dist.send(torch.ones(length), 0)
        if RANK == 0:
            columns = torch.zeros(2, 2)
            self.assertEqual(dist.recv(columns[:, 0]), LAST)
            self.assertEqual(columns.tolist(), [[1, 0], [1, 0]])
            self.assertRaisesRegex(
                GroupError, "sent 4 bytes, but 8", dist.recv, torch.ones(2), LAST
            )
            self.assertRaisesRegex(
                GroupError, "more than the 8 bytes", dist.recv, torch.ones(2), LAST
            )

    def test_subgroups(self):
        ends, alone = dist.new_group([0, LAST]), dist.new_group([LAST])
        for group, members in ((ends, [0, LAST]), (alone, [LAST])):
            if RANK in members:
                total = torch.tensor(RANK + 1)
                dist.all_reduce(total, group=group)
                self.assertEqual(total, sum(members) + len(members))
                dist.destroy_process_group(group)

    def test_work_goes_on_with_nobody_waiting_for_it(self):
        total = torch.ones(1)
        if RANK != 0:
            dist.barrier(GLOO)
        work = dist.all_reduce(total, async_op=True)
        if RANK == 0:
            self.assertFalse(work.is_completed())
            dist.barrier(GLOO)
        while not work.is_completed():
            time.sleep(0.001)
        self.assertEqual(total, SIZE)

    def test_ranks_that_disagree_are_told(self):
        group = dist.new_group()
        with self.assertRaisesRegex(GroupError, "rank 1"):
            dist.all_reduce(torch.ones(1 + (RANK == 1)), group=group)

    def test_forked_workers_do_no_harm(self):
        loader = torch.utils.data.DataLoader(
            torch.ones(4), num_workers=2, multiprocessing_context="fork"
        )
        for batch in itertools.chain(loader, loader):
            dist.all_reduce(batch)
            self.assertEqual(batch, SIZE)


unittest.main(failfast=True)
