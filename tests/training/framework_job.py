"""One process of a job that trains under Lightning, Accelerate, DDP and FSDP.

Frameworks are slow to import, so one launch runs many scenarios: unbroken runs that save
checkpoints, then resumes from those of any launch. The report gives, for each scenario, the steps
that this rank took: the framework's epoch, and the ids of the rows that were not padding.
"""

import contextlib
import json
import logging
import os
import sys
import warnings
from pathlib import Path
from unittest.mock import patch

import lightning
import torch
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import distributed, nn
from torch.utils.data import DataLoader

import shardserve_client as ss
from shardserve_client.torch import Loader, TorchDataset

FEATURES = ["id", "x", "label", "tokens", "user"]
RECORDS, EPOCHS = 101, 3


def real_ids(batch):
    rows = zip(batch["id"].unbind(), batch["mask"].tolist(), strict=True)
    return [number for row, is_real in rows if is_real for number in row.reshape(-1).tolist()]


class Network(nn.Module):
    """It takes the whole batch, which wrappers then rebuild."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(4, 5)

    def forward(self, batch):
        if "x" not in batch:
            return self.linear(torch.ones(4)).sum()
        scores = self.linear(batch["x"])
        losses = nn.functional.cross_entropy(scores, batch["label"], reduction="none")
        return (losses * batch["mask"]).mean()


class CrashError(Exception):
    pass


class Module(lightning.LightningModule):
    """`habits` are things that users' modules do, none of which may change the batches."""

    def __init__(self, saved_at_start=None, habits=(), crash=None):
        super().__init__()
        self.habits, self.crash = habits, crash
        self.network, self.steps, self.validations = Network(), [], []
        self.saved_at_start = saved_at_start

    def on_train_epoch_start(self):
        if self.saved_at_start and self.current_epoch == 1:
            self.trainer.save_checkpoint(self.saved_at_start)

    def on_train_epoch_end(self):
        if "look" in self.habits:
            next(iter(self.trainer.train_dataloader))

    def on_before_batch_transfer(self, batch, dataloader_idx):
        if self.trainer.training and self.crash == ("transfer", self.global_step):
            raise CrashError
        return batch

    def training_step(self, batch):
        if self.crash == ("step", self.global_step):
            raise CrashError
        batches = batch if isinstance(batch, list) else [batch]
        self.steps.append([self.current_epoch, [n for part in batches for n in real_ids(part)]])
        self.log("loss", loss := self.network(batches[0]))
        return loss

    def on_validation_epoch_start(self):
        if not self.trainer.sanity_checking:
            self.validations.append([])
            if "look" in self.habits:
                list(self.trainer.train_dataloader)

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validations[-1] += real_ids(batch)

    def configure_optimizers(self):
        if "estimate" in self.habits:
            assert self.trainer.estimated_stepping_batches > 0
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


class Saver(ModelCheckpoint):
    state_key = property(lambda self: self.filename)


class Launched(LightningEnvironment):
    creates_processes_externally = True

    def teardown(self):
        """Keep the environment for the next Trainer."""


class Job:
    def __init__(self, url, folder):
        self.data, self.folder = ss.Client(url).dataset("rows").take(RECORDS), folder
        self.processes, self.report = int(os.environ["WORLD_SIZE"]), {}

    def loader(self, batch_size=10, features=FEATURES, **options):
        return Loader(self.data, batch_size, features, **options)

    def fit(self, name, train=None, resume=None, save=(), validate=True, **options):
        saved = self.folder / name
        callbacks = [Saver(saved, n, save_top_k=-1, **SAVERS[n]) for n in save]
        habits, crash = options.pop("habits", ()), options.pop("crash", None)
        callbacks += [OnExceptionCheckpoint(saved, "crash")] if crash else []
        trainer = lightning.Trainer(
            **{"max_epochs": EPOCHS, **options},
            accelerator="cpu",
            devices=self.processes,
            strategy="ddp" if self.processes > 1 else "auto",
            plugins=[Launched()],
            logger=False,
            callbacks=callbacks,
            enable_checkpointing=bool(callbacks),
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        module = Module(saved / "start.ckpt" if save else None, habits, crash)
        validation = Loader(self.data.take(25), 5, ["id"]) if validate else None
        resume = resume and self.folder / f"{resume}.ckpt"
        with contextlib.suppress(CrashError):
            trainer.fit(module, train or self.loader(), validation, ckpt_path=resume)
        trainer.save_checkpoint(saved / "after.ckpt")
        weights = module.network.linear.weight.tolist()
        self.report[name] = {"steps": module.steps, "weights": weights}
        self.report[name]["validations"] = module.validations

    def accelerate(self, name, resume=None, registered=False):
        accelerator, network = Accelerator(cpu=True), Network()
        optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9)
        loader = self.loader(last="pad")
        model, optimizer, loader = accelerator.prepare(network, optimizer, loader)
        if registered:
            accelerator.register_for_checkpointing(loader)
        if resume:
            accelerator.load_state(self.folder / resume)
        steps, gathered = [], []
        for epoch in range(loader.epoch, EPOCHS):
            loader.set_epoch(epoch)
            for batch in loader:
                optimizer.zero_grad()
                accelerator.backward(model(batch))
                optimizer.step()
                steps.append([epoch, real_ids(batch)])
                ids, mask = accelerator.gather_for_metrics((batch["id"], batch["mask"]))
                gathered += ids[mask].tolist()
                if not resume and len(steps) in (6, 8, 19):
                    accelerator.save_state(self.folder / name / str(len(steps)))
        weights = network.linear.weight.tolist()
        self.report[name] = {"steps": steps, "weights": weights, "gathered": gathered}

    def prepared(self):
        """Where batches arrive, and what becomes of checkpoints that do not fit."""

        class Elsewhere(Accelerator):
            device = torch.device("meta")

        loaders = [self.loader(), self.loader(), self.loader(device="cpu")]
        Elsewhere(cpu=True).prepare(*loaders, device_placement=[None, False, None])
        self.report["devices"] = [next(iter(loader))["x"].device.type for loader in loaders]

        accelerator, folder, faults = Accelerator(cpu=True), self.folder / "prepared", []
        accelerator.save_state(folder)
        accelerator.prepare(self.loader())
        for text in (None, "{", '{"version": 2}'):
            if text:
                (folder / "shardserve_loaders.json").write_text(text)
            try:
                with warnings.catch_warnings(action="error", category=UserWarning):
                    accelerator.load_state(folder)
            except (UserWarning, ss.RequestError) as fault:
                faults.append(str(fault))
        self.report["faults"] = faults

    def before_fit(self):
        """The length in a copy of the script that Lightning's launcher has started."""
        with patch.dict(os.environ, WORLD_SIZE="2", NODE_RANK="0", LOCAL_RANK="1"):
            del os.environ["RANK"]
            self.report["length before fit"] = len(self.loader())

    def alone(self):
        self.before_fit()
        self.prepared()
        self.accelerate("registered", registered=True)
        self.accelerate("registered resumed", "registered/8", registered=True)
        with patch.dict(os.environ, RANK="0", WORLD_SIZE="4"):
            self.fit("one device of four")
        for place, step in (("step", 11), ("step", 13), ("step", 21), ("transfer", 21)):
            self.fit(name := f"{place} {step}", crash=(place, step))
            self.fit(f"{name} resumed", resume=f"{name}/crash", save=["{step}"])
        self.fit("step 13 resumed again", resume="step 13 resumed/step=22")
        self.fit("step 13 saved later", resume="step 13/after")
        self.fit("overfit", overfit_batches=2, save=["{step}"])
        self.fit("overfit resumed", overfit_batches=2, resume="overfit/step=2")

    def wrapped(self, name, wrap, resume=None):
        model, loader, steps = wrap(Network()), self.loader(), []
        if resume:
            loader.load_state_dict(torch.load(self.folder / resume))
        for epoch in range(loader.epoch, EPOCHS):
            for batch in loader:
                model(batch).backward()
                steps.append([epoch, real_ids(batch)])
                if not resume and len(steps) == 8 and distributed.get_rank() == 0:
                    torch.save(loader.state_dict(), self.folder / name)
        distributed.barrier()
        self.report[name] = {"steps": steps}

    def shard_again(self, name, dispatch, **options):
        configuration = DataLoaderConfiguration(dispatch_batches=dispatch)
        data = TorchDataset(self.data, 10, ["id"], last="pad", **options)
        loader = DataLoader(data, batch_size=1, collate_fn=lambda batches: batches[0])
        loader = Accelerator(cpu=True, dataloader_config=configuration).prepare(loader)
        try:
            self.report[name] = [n for batch in loader for n in batch["id"].tolist()]
        except ss.RequestError as error:
            self.report[name] = str(error)

    def unbroken(self):
        self.fit("plain", save=["{step}", "{epoch}", "validated-{epoch}"])
        self.fit("packed", self.packed(), save=["{step}", "{epoch}"])
        self.accelerate("accelerate")
        if self.processes == 1:
            self.alone()
        else:
            self.fit("looking", save=["validated-{step}"], habits=["look"], val_check_interval=3)
            self.fit("stopped early", max_steps=7)
            self.fit("unvalidated", save=["{step}", "{epoch}"], validate=False, max_steps=999)
            self.fit("limited", save=["{step}", "{epoch}"], limit_train_batches=3)
            self.fit("stopped", save=["{epoch}"], max_steps=8)
            self.fit("combined", self.combined(), save=["{step}"])
            self.fit("bf16", precision="bf16-true", save=["{step}"])
            self.fit("bf16 resumed", precision="bf16-true", resume="bf16/step=8")
            for name, wrap in (("ddp", nn.parallel.DistributedDataParallel), ("fsdp", fsdp)):
                self.wrapped(name, wrap)
                self.wrapped(f"{name} resumed", wrap, resume=name)
            self.shard_again("dispatched", True)
            self.shard_again("sharded", False)
            self.shard_again("sharded once", False, rank=0, world_size=1)

    def packed(self):
        """Each epoch of the mix has other records, and so another number of rows."""
        return Loader(ss.mix([(self.data, 1)], length=34), 1, ["id", "tokens"], pack=45, epoch=1)

    def combined(self):
        return [self.loader(), Loader(self.data.take(35), 10, FEATURES)]

    def resumed(self, scenarios):
        for name, (checkpoint, options) in scenarios.items():
            kind = checkpoint.split("/")[-2]
            if kind == "accelerate":
                self.accelerate(name, checkpoint)
                continue
            make = getattr(self, kind) if kind in ("packed", "combined") else self.loader
            self.fit(name, make(**options.pop("loader", {})), checkpoint, **options)


SAVERS = {
    "{step}": {"every_n_train_steps": 1},
    "{epoch}": {"save_on_train_epoch_end": True},
    "validated-{epoch}": {"save_on_train_epoch_end": False},
    "validated-{step}": {"save_on_train_epoch_end": False},
}


def fsdp(network):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = distributed.init_device_mesh("cpu", (distributed.get_world_size(),))
    return fully_shard(network, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))


def main(url, folder, scenarios):
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    job, rank = Job(url, folder), os.environ["RANK"]
    if job.processes > 1:
        store = f"file://{folder}/store"
        distributed.init_process_group("gloo", store, world_size=2, rank=int(rank))
    if scenarios.pop("unbroken", False):
        job.unbroken()
    job.resumed(scenarios)
    print(json.dumps(job.report))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3]))
