"""Leaks 640 MiB over 20 epochs. Its argument, in JSON, says under which options and limits."""

import json
import resource
import sys
import threading

import memguard.lightning
from memguard.records.units import MIB
from tests.lightning.tiny import L, Model, digest, fit, loader, mebibytes, weights

job = json.loads(sys.argv[1])


def status(counter):
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(counter))


class Leaks(Model):
    def during_training(self, loss):
        if "in_validation" not in job:
            self.kept.append(mebibytes(1) * loss.item())

    def during_validation(self):
        if "in_validation" in job and not self.trainer.sanity_checking:
            self.kept.append(mebibytes(job["in_validation"]))


class Meter(L.Callback):
    def on_train_start(self, trainer, module):
        self.start = self.peak = status("RssAnon")
        self.done = threading.Event()
        threading.Thread(target=self.poll, daemon=True).start()
        if "rlimit" in job:
            resource.setrlimit(resource.RLIMIT_DATA, (status("VmData") + job["rlimit"] * MIB, -1))

    def poll(self):
        while not self.done.wait(0.002):
            self.peak = max(self.peak, status("RssAnon"))


fit(Model(), max_epochs=1)  # what a first fit imports and caches is no part of the measurement
options = job.get("options")
if "memory_limit" in job:
    options["memory_limit"] = status("RssAnon") + job["memory_limit"] * MIB
guards = [] if options is None else [memguard.lightning.MemGuard(**options)]
model, meter = Leaks(), Meter()
trainer = fit(model, meter, *guards, data=loader(32), max_epochs=20, ckpt_path=job.get("ckpt_path"))
meter.done.set()
result = {
    "peak": meter.peak - meter.start,
    "steps": trainer.global_step,
    "weights": weights(model),
    "kept": [len(model.kept), digest(tensor[::4099] for tensor in model.kept)],
    "statuses": [finding.status for guard in guards for finding in guard.report.findings],
}
print(json.dumps(result))
