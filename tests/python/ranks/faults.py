"""A job in which the function that the argument names goes wrong."""

import os
import signal
import sys
import threading
import time

import lockstep_ddp
import torch
import torch.distributed as dist


def total():
    one = torch.ones(1)
    dist.all_reduce(one)
    return f"sum {one.item()}"


def none():
    print(total())


def train(wrapper, mishap):
    model = wrapper(torch.nn.Linear(3, 3))
    for step in range(4):
        loss = model(torch.ones(3)).sum()
        if step == 3:
            mishap()
        loss.backward()


def ours(module):
    return lockstep_ddp.DistributedDataParallel(module)


def on_rank_1(number):
    return lambda: dist.get_rank() == 1 and os.kill(os.getpid(), number)


def freeze():
    train(torch.nn.parallel.DistributedDataParallel, on_rank_1(signal.SIGSTOP))


def freeze_in_ours():
    train(ours, on_rank_1(signal.SIGSTOP))


def die():
    train(ours, on_rank_1(signal.SIGKILL))


def stall():
    train(torch.nn.parallel.DistributedDataParallel, lambda: time.sleep(600 * dist.get_rank()))


def leave_a_receiver():
    if dist.get_rank() == 0:
        dist.recv(torch.ones(1), 1)


def press_ctrl_c_while_rank_1_sleeps():
    if dist.get_rank() == 1:
        time.sleep(600)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()


def interrupt():
    press_ctrl_c_while_rank_1_sleeps()
    total()


def interrupt_async():
    press_ctrl_c_while_rank_1_sleeps()
    dist.all_reduce(torch.ones(1), async_op=True).wait()


def interrupt_ours():
    train(ours, press_ctrl_c_while_rank_1_sleeps)


def save_on_sigterm():
    def save(*_):
        if dist.get_rank() == 0:
            time.sleep(12)
            print("saved slowly")
        os._exit(143)

    signal.signal(signal.SIGTERM, save)
    dist.barrier()
    print("ready")
    time.sleep(600)


def restart():
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        sys.exit(3)
    names = (
        "ROLE_NAME",
        "ROLE_RANK",
        "ROLE_WORLD_SIZE",
        "TORCHELASTIC_RESTART_COUNT",
        "TORCHELASTIC_MAX_RESTARTS",
    )
    print(*(os.environ[name] for name in names), total())


name = sys.argv[1]
lockstep_ddp.set_variables_from_mpi()
dist.init_process_group("gloo" if name in ("restart", "save_on_sigterm") else "lockstep")
try:
    globals()[name]()
except (RuntimeError, KeyboardInterrupt) as error:
    print(f"caught {error!r}")
    time.sleep(7 if name == "freeze" else 0)  # A C++ rank would be ended sooner.
    print("finally has ended")
    raise
