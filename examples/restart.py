"""A native leak of 1,200 MiB in a process that has room for 500, and still the same weights.

Run with no arguments, it trains three times: with no leak, with the leak, and with the leak under
``memguard run`` and ``on_limit: restart``. The training code knows nothing of memguard. Linux only.
"""

import ctypes
import hashlib
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

MIB = 2**20
EPOCHS, BATCHES, LEAK, ROOM = 20, 10, 6 * MIB, 500 * MIB


def leak_in_native_code():
    malloc = ctypes.CDLL(None).malloc
    malloc.restype = ctypes.c_void_p
    if not (address := malloc(LEAK)):
        raise MemoryError
    ctypes.memset(address, 1, LEAK)


def train(leaky):
    import lightning.pytorch as L
    import torch
    from torch import nn

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(16, 32), nn.Dropout(0.3), nn.Linear(32, 1))

        def on_train_start(self):
            most = psutil.Process().memory_info().data + ROOM
            resource.setrlimit(resource.RLIMIT_DATA, (most, resource.RLIM_INFINITY))

        def training_step(self, batch):
            if leaky:
                leak_in_native_code()
            return self.net(batch).pow(2).mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    L.seed_everything(0, verbose=False)
    torch.set_num_threads(1)
    model = Model()
    batches = torch.utils.data.DataLoader(torch.randn(32 * BATCHES, 16), 32, shuffle=True)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    L.Trainer(accelerator="cpu", max_epochs=EPOCHS, **quiet).fit(model, batches)
    weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    print(hashlib.sha256(weights).hexdigest()[:12])


def launch(argument, *launcher):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "memguard.yaml").write_text("on_limit: restart\n")
        command = [sys.executable, *launcher, Path(__file__).absolute(), argument]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def main():
    sound, leaking = launch("sound"), launch("leaky")
    guarded = launch("leaky", "-m", "memguard", "run", "--config", "memguard.yaml")
    print(guarded.stderr[guarded.stderr.rfind("memguard: 1 leak") :])
    print(f"no leak              weights {sound.stdout.strip()}")
    print(f"leak                 {leaking.stderr.splitlines()[-1]}")
    print(f"leak, with restarts  weights {guarded.stdout.strip()}")
    if not sound.stdout or sound.stdout != guarded.stdout:
        sys.exit("The weights differ.")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        train(leaky=sys.argv[1] == "leaky")
    else:
        main()
