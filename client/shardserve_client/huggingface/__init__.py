"""Hugging Face: `Trainer(model, args, train_dataset=ds, features=features).train()`.

Accelerate never sees these batches, so it does not shard them again. Padding rows are removed
before the model, and each batch's mean loss is weighed by its share of the step's labels. A
process with only padding must still join the collectives, so it runs one row at weight zero.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from ..adapting import needing
from ..core.batch import Batch
from ..core.schedule import Schedule
from ..dataset import Dataset
from ..errors import DataError, RequestError
from ..specs import Features
from ..stream import Stream, plan_of

with needing("transformers, accelerate and torch"):
    import torch
    import transformers
    from accelerate.utils import recursively_apply
    from transformers.trainer import TRAINER_STATE_NAME
    from transformers.trainer_utils import get_last_checkpoint
    from transformers.utils.versions import require_version

    from .collating import LABEL_ALIASES, examples_of, padded_inputs

require_version("transformers>=5.10")
for _hook in ("_init_training_state", "_run_epoch"):  # Without these a resume would be wrong.
    if not hasattr(transformers.Trainer, _hook):
        raise ImportError(
            f"The Trainer of transformers {transformers.__version__} has no {_hook}, which this "
            "adapter needs. Version 5.27 has."
        )

__all__ = ["Trainer"]

_STATE_VERSION = 1
_SET_BY_ARGS = {"batch_size", "features", "seed", "epoch", "epochs", "rank", "world_size", "last"}


class _Inputs(dict[str, Any]):
    """A model's inputs, and how much they count."""

    rows: int
    """Rows that are not padding."""
    state: dict[str, Any]
    num_items: Any
    """The labels that the loss is a mean over, as Trainer counts them; None without `labels`."""
    weight: Any
    """This batch's share of its step, over all processes and accumulated batches."""


@dataclass
class _Loader:
    """One process's batches of an epoch, as model inputs."""

    dataset: Dataset
    open: Callable[..., Stream]
    schedule: Schedule
    collate: Callable[[Batch], _Inputs]
    epoch: int = 0
    start: dict[str, Any] | None = None
    """Where in `epoch` each pass begins, if not at its beginning."""
    state: dict[str, Any] | None = None
    """The place that Trainer has reached. It sets this, so that a callback's pass moves nothing."""

    def __len__(self) -> int:
        return self.schedule.count(1)

    def __iter__(self) -> Iterator[_Inputs]:
        with self.open(epoch=self.epoch) as stream:
            if self.start:
                stream.load_state_dict(self.start)
            # On the caller's thread, as a collator draws on the checkpointed random state.
            yield from map(self.collate, stream)

    @property
    def left(self) -> int:
        """The batches of this epoch that are still to come."""
        if not self.state:
            return len(self)
        is_over = self.state["epoch"] > self.epoch
        return 0 if is_over else self.schedule.count(1, self.state["position"])

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.epoch, self.start, self.state = epoch, None, None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.open(epochs=None).load_state_dict(state)  # Refuses other data, or another order.
        self.epoch, self.start, self.state = state["epoch"], state, state
        if not self.left:
            self.set_epoch(self.epoch + 1)


class _ShardservePosition(transformers.TrainerCallback):  # type: ignore[misc]
    """A callback that keeps the place in the data in trainer_state.json, under its own name."""

    def on_step_end(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        if isinstance(loader := context["train_dataloader"], _Loader):
            saved = {"version": _STATE_VERSION, "step": state.global_step, "stream": loader.state}
            state.stateful_callbacks[type(self).__name__] = saved
            state.epoch = loader.epoch + (len(loader) - loader.left) / len(loader)


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` whose datasets may be Shardserve's.

    `features` and `options` are given to `Dataset.batches`. `eval_features` and `eval_options`
    replace them in `evaluate` and `predict`, which always read in stored order.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        *arguments: Any,
        features: Features = None,
        eval_features: Features = None,
        options: Mapping[str, Any] | None = None,
        eval_options: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        for name in {*(options or ()), *(eval_options or ())}:
            if name in _SET_BY_ARGS:
                raise RequestError(f"Trainer's own arguments decide {name!r}, so it is no option.")
            if name == "pack":
                raise RequestError(
                    "Trainer needs as many steps in each epoch, and with pack they vary. "
                    'To fill rows with tokens, train on ds.chunks("input_ids", length, separator).'
                )
        super().__init__(model, args, data_collator, *arguments, **keywords)
        self._features, self._options = features, dict(options or {})
        self._eval_features = features if eval_features is None else eval_features
        self._eval_options = self._options if eval_options is None else dict(eval_options)
        self._implicit_collator = self.data_collator if data_collator is None else None
        self._saved_position: dict[str, Any] | None = None
        self._saved_step = 0
        self._train_loader: _Loader | None = None
        # First, so that other callbacks see the epoch that it sets.
        self.callback_handler.callbacks.insert(0, _ShardservePosition())

    # Reading

    def get_train_dataloader(self) -> Any:
        self._train_loader = None
        if not _is_ours(self.train_dataset):
            return super().get_train_dataloader()
        strategy, options = self.args.train_sampling_strategy, dict(self._options)
        if strategy == "group_by_length":
            options.setdefault("bucket_by", getattr(self.model, "main_input_name", "input_ids"))
        elif strategy == "sequential":
            options.setdefault("shuffle", False)
        elif strategy != "random":
            raise RequestError(
                f'train_sampling_strategy={strategy!r} is not supported; "group_by_length" is.'
            )
        loader = self._loader(self.train_dataset, self._train_batch_size, self._features, options)
        if self._saved_position:
            loader.load_state_dict(self._saved_position)
        self._train_loader = loader
        return loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        if not _is_ours(dataset):
            return super().get_eval_dataloader(eval_dataset)
        return self._eval_loader(dataset, self._eval_features)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not _is_ours(test_dataset):
            return super().get_test_dataloader(test_dataset)
        features, labels = self._eval_features, {*LABEL_ALIASES, *self.label_names}
        if features is not None:  # A test set often has no labels.
            specs = features if isinstance(features, Mapping) else dict.fromkeys(features)
            stored = {*test_dataset.schema, *test_dataset.specs()}
            features = {
                name: spec
                for name, spec in specs.items()
                if name not in labels or (getattr(spec, "key", None) or name) in stored
            }
        loader = self._eval_loader(test_dataset, features)
        loader.collate = lambda batch: self._collate(_without_errors(batch))
        return loader

    def _eval_loader(self, dataset: Dataset, features: Features) -> _Loader:
        options = {**self._eval_options, "shuffle": False, "bucket_by": None}
        return self._loader(dataset, self.args.eval_batch_size, features, options)

    def _loader(
        self, dataset: Dataset, batch_size: int, features: Features, options: Mapping[str, Any]
    ) -> _Loader:
        args = self.args
        if self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            raise RequestError(
                "Tensor, context and sequence parallelism are not supported: each process gets "
                "rows of its own."
            )
        if args.accelerator_config.split_batches:
            raise RequestError("split_batches is not supported: give each device's batch size.")
        if features is None and not options.get("apply"):
            features = self._used(dataset.specs())  # What the model does not take is not read.
        last: Any = "drop" if args.dataloader_drop_last else "short"
        open = partial(
            dataset.batches,
            batch_size,
            features,
            seed=args.seed if args.data_seed is None else args.data_seed,
            rank=args.process_index,
            world_size=args.world_size,
            last=last,
            **options,
        )
        # Opening a stream now reports bad features and options before the model is prepared.
        return _Loader(dataset, open, plan_of(open()).schedule, self._collate)

    def _used(self, features: Mapping[str, Any]) -> dict[str, Any]:
        if not self.args.remove_unused_columns:
            return dict(features)
        accepted = self._model_arguments()
        if used := {name: value for name, value in features.items() if name in accepted}:
            return used
        raise RequestError(
            f"The model takes none of the features {', '.join(features):.200}; it takes "
            f"{', '.join(accepted)}. Name them so in features=, or give a data_collator and set "
            "remove_unused_columns=False."
        )

    def _model_arguments(self) -> list[str]:
        self._set_signature_columns_if_needed()
        return list(self._signature_columns)

    def _collate(self, batch: Batch) -> _Inputs:
        real = np.flatnonzero(batch.mask)
        rows = real if len(real) else np.arange(1)
        features = {name: value[rows] for name, value in self._used(batch).items()}
        # A clip keeps its padded frames, as video models take no other number.
        lengths = {
            name: batch.lengths[name][rows]
            for name, value in features.items()
            if name in batch.lengths and isinstance(value, np.ndarray) and 1 < value.ndim < 4
        }
        if self.data_collator in (self._implicit_collator, transformers.default_data_collator):
            inputs = _Inputs(self._pad(features, lengths))
        else:
            inputs = _Inputs(self.data_collator(examples_of(features, lengths)))
        inputs.rows, inputs.state = len(real), batch.state
        return inputs

    def _pad(self, features: dict[str, Any], lengths: dict[str, Any]) -> dict[str, Any]:
        processor, config = self.processing_class, getattr(self.model, "config", None)
        ids = (getattr(owner, "pad_token_id", None) for owner in (config, processor))
        pad_token_id = next((id for id in ids if id is not None and id >= 0), None)
        main = (
            "input_ids" if "input_ids" in features else getattr(self.model, "main_input_name", "")
        )
        takes_mask = "attention_mask" in self._model_arguments()
        masked = main if takes_mask and getattr(processor, "return_attention_mask", True) else None
        return padded_inputs(features, lengths, self.label_names, pad_token_id, masked)

    # Resuming

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if not _is_ours(self.train_dataset):
            return super().train(resume_from_checkpoint, *arguments, **keywords)
        if resume_from_checkpoint is True:  # If there is none, Trainer says so.
            resume_from_checkpoint = get_last_checkpoint(self.args.output_dir) or True
        step, position = 0, None
        if resume_from_checkpoint not in (None, False, True) and not self.args.ignore_data_skip:
            step, position = _read_position(Path(resume_from_checkpoint))
        # Wrapped rather than overridden, so that it holds for a subclass's methods too.
        weighted = partial(self._train_on, self.training_step)
        with patch.multiple(
            self, training_step=weighted, _saved_step=step, _saved_position=position
        ):
            return super().train(resume_from_checkpoint, *arguments, **keywords)

    def set_initial_training_values(self, args: Any, dataloader: Any, *arguments: Any) -> Any:
        """Plan the steps from the saved place, which may be that of another batch or world size."""
        values = super().set_initial_training_values(args, dataloader, *arguments)
        if not self._saved_position:
            return values
        _, per_epoch, *others, max_steps = values
        left = math.ceil(dataloader.left / args.gradient_accumulation_steps)
        done = (dataloader.epoch + 1) * per_epoch - left
        if args.max_steps <= 0:
            max_steps += self._saved_step - done
        to_do = max_steps - self._saved_step
        epochs = math.ceil((done + to_do) / per_epoch) if to_do > 0 else dataloader.epoch
        return (epochs, per_epoch, *others, max_steps)

    def _init_training_state(self, *arguments: Any, **keywords: Any) -> Any:
        """The epoch to begin in, and the batches to skip: none, as the loader starts after them."""
        start = super()._init_training_state(*arguments, **keywords)
        return (
            (self._train_loader.epoch, 0) if self._saved_position and self._train_loader else start
        )

    def _run_epoch(self, **context: Any) -> Any:
        """A resumed epoch is shorter, and must end with an optimizer step all the same."""
        if isinstance(loader := context["train_dataloader"], _Loader):
            loader.set_epoch(context["epoch"])
            updates = math.ceil(loader.left / self.args.gradient_accumulation_steps)
            context.update(steps_in_epoch=loader.left, num_update_steps_per_epoch=updates)
        return super()._run_epoch(**context)

    def _save_checkpoint(self, *arguments: Any, **keywords: Any) -> Any:
        """An epoch that a callback has ended is over after a resume too."""
        loader, control = self._train_loader, self.control
        saved = self.state.stateful_callbacks.get(_ShardservePosition.__name__)
        if loader and saved and control.should_epoch_stop and not control.should_training_stop:
            saved["stream"] = {**saved["stream"], "epoch": loader.epoch + 1, "position": 0}
            saved["stream"].pop("window", None)
        return super()._save_checkpoint(*arguments, **keywords)

    # Losses and metrics

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        if self._train_loader is None:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        if step := list(islice(epoch_iterator, num_batches)):
            self._train_loader.state = step[-1].state
            self._weigh(step)
        return step, None

    def _weigh(self, step: list[_Inputs]) -> None:
        device, counts = self.args.device, []
        # Trainer knows which labels a loss ignores or shifts, but counts only for some models.
        with self._within_process(), patch.object(self, "model_accepts_loss_kwargs", True):
            for inputs in step:
                _, items = super().get_batch_samples(iter([inputs]), 1, device)
                count = inputs.rows if items is None else items.sum() * (inputs.rows > 0)
                counts.append(torch.as_tensor(count, dtype=torch.float32, device=device))
                inputs.num_items = None if items is None else items.clamp(min=1)
        total = self.accelerator.reduce(torch.stack(counts).sum(), "sum")
        for inputs, count in zip(step, counts, strict=True):
            inputs.weight = count / total.clamp(min=1)

    def _within_process(self) -> Any:
        """A context in which a loss is its own batch's mean, whether or not it heeds the count."""
        return patch.object(self.args, "average_tokens_across_devices", False)

    def _train_on(self, step: Callable[..., Any], model: Any, inputs: Any, num_items: Any) -> Any:
        if not isinstance(inputs, _Inputs):  # A subclass has made its own loader.
            return step(model, inputs, num_items)
        # Gradients are averaged over the processes, and summed over accumulated batches.
        weight, compute_loss = inputs.weight * self.args.world_size, self.compute_loss

        def weighted(*arguments: Any, **keywords: Any) -> Any:
            result = compute_loss(*arguments, **keywords)
            if isinstance(result, tuple):
                return (_weighted(result[0], weight), *result[1:])
            return _weighted(result, weight)

        changes = patch.multiple(self, compute_loss=weighted, current_gradient_accumulation_steps=1)
        with self._within_process(), changes:
            loss = step(model, inputs, inputs.num_items)
        _empty_if_padding(inputs)
        return loss

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **keywords: Any) -> Any:
        if not isinstance(dataloader, _Loader):
            return super().evaluation_loop(dataloader, *arguments, **keywords)
        step, rows = self.prediction_step, 0

        def predict(model: Any, inputs: _Inputs, *arguments: Any, **keywords: Any) -> Any:
            nonlocal rows
            rows, dataloader.state = inputs.rows, inputs.state
            self._weigh([inputs])
            with self._within_process():
                loss, logits, labels = step(model, inputs, *arguments, **keywords)
            if self.args.world_size > 1 and isinstance(labels, list):
                raise RequestError("Labels that are a list can be evaluated in one process only.")
            if loss is not None:
                sums = torch.stack([_weighted(loss, inputs.weight), inputs.weight])
                loss = torch.div(*self.accelerator.reduce(sums, "sum"))
            _empty_if_padding(inputs)
            return loss, logits, labels

        changes: dict[str, Any] = {
            "prediction_step": predict,
            "gather_function": partial(recursively_apply, lambda t: self._gather(t, rows)),
        }
        if self.args.batch_eval_metrics and (metrics := self.compute_metrics):
            # Accelerate knows the last batch only of a loader that it has prepared.
            changes["compute_metrics"] = lambda batch, compute_result: metrics(
                batch, compute_result=not dataloader.left
            )
        with patch.multiple(self, **changes):
            return super().evaluation_loop(dataloader, *arguments, **keywords)

    def _gather(self, tensor: Any, rows: int) -> Any:
        """The real rows of every process, in order. Trainer repeats a loss to fill a batch."""
        tensor = torch.atleast_1d(tensor)
        size = rows if not rows or len(tensor) == self.args.eval_batch_size else len(tensor)
        sizes = self.accelerator.gather(torch.tensor([size], device=self.args.device)).tolist()
        padded = tensor.new_zeros((max(*sizes, 1), *tensor.shape[1:]))
        padded[:size] = tensor[:size]
        parts = self.accelerator.gather(padded).chunk(len(sizes))
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])


def _is_ours(dataset: Any) -> bool:
    if not isinstance(dataset, Dataset) and type(dataset).__module__.startswith(
        "shardserve_client."
    ):
        raise RequestError(
            f"Trainer takes the dataset itself, from Client.dataset or shardserve.open, not a "
            f"{type(dataset).__name__}."
        )
    return isinstance(dataset, Dataset)


def _read_position(checkpoint: Path) -> tuple[int, dict[str, Any]]:
    """A checkpoint's step, and its stream's state."""
    state = transformers.TrainerState.load_from_json(checkpoint / TRAINER_STATE_NAME)
    saved = state.stateful_callbacks.get(_ShardservePosition.__name__, {})
    # Another Trainer carries the entry on, unchanged, into its own checkpoints.
    if (saved.get("version"), saved.get("step")) != (_STATE_VERSION, state.global_step):
        raise RequestError(
            f"{checkpoint} holds no place in the data that this Trainer can read. To resume from "
            "the start of an epoch, set ignore_data_skip=True."
        )
    return state.global_step, saved["stream"]


def _without_errors(batch: Batch) -> Batch:
    if batch.errors:
        raise DataError(
            f"{next(iter(batch.errors.values()))} predict cannot mask a record, as later "
            "predictions would be out of place. Give the spec a default, or leave the record out.",
            "bad_feature",
        )
    return batch


def _weighted(loss: Any, weight: Any) -> Any:
    """Zero at weight zero, even for the NaN that is the mean over no labels."""
    return torch.where(weight > 0, loss, 0) * weight


def _empty_if_padding(inputs: _Inputs) -> None:
    """Leave no rows for Trainer to count as tokens seen, or to give to a metric."""
    if not inputs.rows:
        inputs.update({n: v[:0] for n, v in inputs.items() if torch.is_tensor(v) and v.ndim})
