"""A fit on two gloo processes. Its argument, in JSON, says how it starts and what goes wrong."""

import json
import os
import sys

import memguard.lightning
from memguard.records.units import MIB
from tests.lightning.tiny import L, Model, fit, loader, mebibytes, torch
from tests.limits import limit_above_now

job = json.loads(sys.argv[1])
COLLECTIVES = ("all_reduce", "broadcast", "barrier", "all_gather", "broadcast_object_list")


class Leaks(Model):
    def on_fit_start(self):
        self.collectives = 0
        for name in COLLECTIVES:
            setattr(torch.distributed, name, self.counted(getattr(torch.distributed, name)))
        if self.global_rank in job.get("broken", ()):
            os.environ.pop("MEMGUARD_STRICT")
            memguard.measure.counters.reader.Counters.read = None

    def configure_model(self):
        if job["strategy"] == "fsdp2":
            from torch.distributed.fsdp import fully_shard

            self.net[2] = torch.nn.Identity()  # buffers are not sharded
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def counted(self, collective):
        def call(*args, **kwargs):
            self.collectives += 1
            return collective(*args, **kwargs)

        return call

    def during_validation(self):
        if self.global_rank in job.get("leaking", ()):
            self.kept.append(mebibytes(job.get("mebibytes", 1)))

    def on_train_end(self):
        self.leave_note("finished")

    def leave_note(self, ending):
        note = {"ending": ending, "steps": self.global_step, "collectives": self.collectives}
        with open(f"rank{self.global_rank}.json", "w") as file:
            json.dump(note, file)


def main():
    options = job.get("options", {})
    if "room" in job:
        options["memory_limit"] = limit_above_now(job["room"] * MIB)
    guard, model = memguard.lightning.MemGuard(**options), Leaks()
    if (strategy := job["strategy"]) == "fsdp2":
        strategy = L.strategies.ModelParallelStrategy(2, 1, save_distributed_checkpoint=False)
    try:
        trainer = fit(model, guard, data=loader(8), devices=2, strategy=strategy, max_epochs=20)
    except memguard.LeakError:
        model.leave_note("raised")
        return
    if job["strategy"] != "ddp_spawn":
        trainer.strategy.barrier()  # the other rank has written its last line
    if trainer.global_rank == 0:
        print(json.dumps([[f.holder, f.ranks] for f in guard.report.findings]))


if __name__ == "__main__":
    main()
