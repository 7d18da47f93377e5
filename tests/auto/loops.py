"""Training loops that know nothing of memguard. The arguments name one, and ``leaky`` or not."""

import itertools
import resource
import sys
import threading
import time

import psutil
import torch
from torch.utils.data import DataLoader

from memguard.cli.attach import guard_loops

kept = []


def keep(into=kept, size=2**17):
    if "leaky" in sys.argv:
        into.append(torch.ones(size))


def trainee():
    net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1))
    return net, torch.optim.Adam(net.parameters())


def loader(batches=6):
    return DataLoader(torch.randn(batches, 8), shuffle=True)


def step(net, optimizer, x):
    optimizer.zero_grad()
    net(x).square().mean().backward()
    optimizer.step()


def local_variable():
    (net, optimizer), train, held_out, answers = trainee(), loader(), loader(3), []
    for _ in range(8):
        for x in train:
            net.train()
            step(net, optimizer, x)
        net.eval()
        for _ in held_out:
            keep(answers)


def two_optimizers():
    critic, artist, train = trainee(), trainee(), loader(10)
    for _ in range(8):
        for number, x in enumerate(train):
            step(*critic, x)
            if number % 5 == 4:
                step(*artist, x)
            keep()


def no_loader():
    net, optimizer = trainee()
    for number in range(400):
        step(net, optimizer, torch.randn(4, 8))
        if number % 40 == 39:
            net.eval()
            keep(size=2**19)
            net.train()


def new_loaders_and_accumulation():
    net, optimizer = trainee()
    for _ in range(8):
        for number, (x, y) in enumerate(zip(loader(8), loader(8), strict=False)):
            net(x + y).sum().backward()
            if number % 2:
                optimizer.step()
                optimizer.zero_grad()
        outputs = []
        with torch.no_grad():
            for _ in itertools.chain(loader(2), loader(2), loader(2), loader(2)):
                outputs.append(torch.ones(2**18))
                keep()


def folds():
    for _ in range(8):
        net, optimizer = trainee()
        net.table = torch.ones(2**19)
        for x in loader():
            step(net, optimizer, x)
        if "leaky" in sys.argv:
            kept.append(net)


def ever_wider():
    for trial in range(1, 10):
        net = torch.nn.Linear(512, 512 * trial)
        optimizer = torch.optim.Adam(net.parameters())
        for x in DataLoader(torch.ones(8, 512)):
            step(net, optimizer, x)


def dies_in_validation():
    net, optimizer = trainee()
    for x in loader():
        step(net, optimizer, x)
    net.eval()
    for x in loader():
        x.repeat(2**50, 1)


def dies_gathering():
    net, optimizer = trainee()
    for x in loader():
        step(net, optimizer, x)
    most = psutil.Process().memory_info().data + 300 * 2**20
    resource.setrlimit(resource.RLIMIT_DATA, (most, resource.RLIM_INFINITY))
    net.eval()
    with torch.no_grad():
        torch.cat([net(x).repeat(2**20, 1) for x in loader(200)])


def dies_in_a_search():
    trainee()
    most = psutil.Process().memory_info().data + 800 * 2**20
    resource.setrlimit(resource.RLIMIT_DATA, (most, resource.RLIM_INFINITY))
    for _ in range(10):
        net = torch.nn.Linear(3000, 3000)
        optimizer = torch.optim.Adam(net.parameters())
        for _ in range(4):
            step(net, optimizer, torch.ones(3000))
        kept.append(optimizer)


def on_a_thread():
    thread = threading.Thread(target=two_optimizers)
    thread.start()
    thread.join()


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    net, optimizer, train, held_out = accelerator.prepare(*trainee(), loader(), loader(4))
    for _ in range(8):
        net.train()
        for x in train:
            accelerator.backward(net(x).sum())
            optimizer.step()
            optimizer.zero_grad()
        net.eval()
        for _ in held_out:
            keep()


def fabric():
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator="cpu")
    (net, optimizer), train = fabric.setup(*trainee()), fabric.setup_dataloaders(loader())
    for _ in range(8):
        for x in train:
            fabric.backward(net(x).sum())
            optimizer.step()
            keep()


def compiled():
    (net, optimizer), train = trainee(), loader()
    net = torch.compile(net, backend="eager", fullgraph=True)
    for _ in range(8):
        for x in train:
            net(x).sum().backward()
            optimizer.step()
            keep()


def compiled_optimizer():
    net, optimizer = trainee()
    update = torch.compile(optimizer.step, backend="eager")
    for x in loader():
        net(x).sum().backward()
        update()
    print(int(optimizer.state[net[0].weight]["step"]))


def out_of_memory():
    (net, optimizer), hoard = trainee(), []
    for number in range(200):
        step(net, optimizer, torch.randn(4, 8))
        if number == 1:
            most = psutil.Process().memory_info().data + 300 * 2**20
            resource.setrlimit(resource.RLIMIT_DATA, (most, resource.RLIM_INFINITY))
        hoard.append(torch.ones(2**21))


def validates_in_one_batch():
    net, optimizer = trainee()
    for _ in range(5):
        net.train()
        for x in loader():
            step(net, optimizer, x)
        net.eval()
        for _ in loader(1):
            activations = torch.ones(2**25)
            time.sleep(0.05)
            del activations


def watched():
    import memguard

    net, optimizer = trainee()
    step(net, optimizer, torch.randn(4, 8))
    with memguard.watch(net, optimizer) as guard:
        for _ in guard.epochs(range(8)):
            step(net, optimizer, torch.randn(4, 8))


guard_loops(torch)
globals()[sys.argv[1]]()
