"""Other people's training code over the backend, beside one process."""

import copy
import os
import shutil
import tempfile
import unittest
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
FOLDER = Path(tempfile.gettempdir()) / f"lockstep-trainers-{os.environ['MASTER_PORT']}"
STEPS = 3
torch.manual_seed(0)
SAMPLES = torch.randn(4 * SIZE, 8)


class Model(nn.Sequential):
    def __init__(self):
        torch.manual_seed(1)
        super().__init__(nn.Linear(8, 9), nn.Tanh(), nn.Linear(9, 3))

    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


def train(model, samples):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(samples)["loss"].backward()
        optimizer.step()
    return model


def assert_trained(state):
    assert dist.get_backend() == "lockstep"
    torch.testing.assert_close(state, train(Model(), SAMPLES).state_dict())


def tearDownModule():
    dist.barrier()
    shutil.rmtree(FOLDER, ignore_errors=True)
    dist.destroy_process_group()


class PyTorch(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        dist.init_process_group("lockstep")

    def test_ddp(self):
        ddp = train(nn.parallel.DistributedDataParallel(Model()), SAMPLES[RANK::SIZE])
        assert_trained(ddp.module.state_dict())

    def test_a_hook_that_makes_collectives_in_a_callback(self):
        def twice(_, bucket):
            def again(done):
                dist.all_reduce(done.value()[0], async_op=True).wait()
                return done.value()[0] / SIZE**2

            return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(again)

        ddp = nn.parallel.DistributedDataParallel(Model())
        ddp.register_comm_hook(None, twice)
        assert_trained(train(ddp, SAMPLES[RANK::SIZE]).module.state_dict())

    def test_fsdp2_and_a_distributed_checkpoint(self):
        import torch.distributed.checkpoint as dcp
        from torch.distributed.fsdp import fully_shard

        model = Model()
        loaded = copy.deepcopy(model.state_dict())
        mesh = dist.init_device_mesh("cpu", (SIZE,))
        for part in (model[0], model):
            fully_shard(part, mesh=mesh)
        dcp.save(train(model, SAMPLES[RANK::SIZE]).state_dict(), checkpoint_id=FOLDER)
        dcp.load(loaded, checkpoint_id=FOLDER)
        assert_trained(loaded)


class Others(unittest.TestCase):
    def test_transformers(self):
        from transformers import Trainer, TrainingArguments

        dist.init_process_group("lockstep")
        arguments = TrainingArguments(
            FOLDER,
            use_cpu=True,
            per_device_train_batch_size=4,
            max_steps=STEPS,
            optim="sgd",
            learning_rate=0.1,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            report_to=[],
        )
        model = Model()
        Trainer(model, arguments, train_dataset=[{"x": x} for x in SAMPLES]).train()
        assert_trained(model.state_dict())

    def test_lightning(self, strategy=None):
        import lightning

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.model = Model()

            def training_step(self, batch):
                return self.model(batch)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        strategy = (strategy or lightning.pytorch.strategies.DDPStrategy)(
            process_group_backend="lockstep"
        )
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=SIZE,
            strategy=strategy,
            max_steps=STEPS,
            logger=False,
            enable_checkpointing=False,
        )
        module = Module()
        trainer.fit(module, torch.utils.data.DataLoader(SAMPLES, batch_size=4))
        assert_trained(module.model.state_dict())

    def test_lightning_with_our_wrapper(self):
        from lightning.pytorch.strategies import DDPStrategy
        from lockstep_ddp import DistributedDataParallel

        class Strategy(DDPStrategy):
            def _setup_model(self, model):
                return DistributedDataParallel(model)

        self.test_lightning(Strategy)


unittest.main(failfast=True)
