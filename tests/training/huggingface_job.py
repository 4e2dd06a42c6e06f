"""One process of a Hugging Face job. It runs every scenario, and pickles what each one saw."""

# Each scenario runs before the loop that made it goes on.
# ruff: noqa: B023

import os
import pickle
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers as hf
from tokenizers import Tokenizer, models
from training_support import Relay

import shardserve_client as ss
from shardserve_client.huggingface import Trainer
from shardserve_client.torch import TorchDataset

WORLD = int(os.environ.get("WORLD_SIZE", 1))
VOCABULARY = 128
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "pad_token_id": 1,
}
TEXT = {"input_ids": ss.Padded(), "labels": ss.Padded(key="input_ids")}


def bert(kind=hf.BertForSequenceClassification, dropout=0.0, num_labels=3):
    torch.manual_seed(0)
    dropouts = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return kind(hf.BertConfig(num_labels=num_labels, initializer_range=0.3, **dropouts, **SIZES))


def llama():
    torch.manual_seed(0)
    return hf.LlamaForCausalLM(hf.LlamaConfig(initializer_range=0.3, **SIZES))


def tokenizer():
    words = {"[UNK]": 0, "[PAD]": 1, "[MASK]": 2} | {str(i): i for i in range(3, VOCABULARY)}
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(words, "[UNK]")),
        pad_token="[PAD]",
        mask_token="[MASK]",
    )


class Job:
    def __init__(self, url, folder):
        self.url, self.folder, self.data = url, folder, ss.Client(url).dataset("text")

    def trainer(self, name, model=None, kind=Trainer, given=None, **changes):
        """Steps have 20 rows, so the last has one, and leaves the second process only padding."""
        settings = {
            "use_cpu": True,
            "report_to": [],
            "disable_tqdm": True,
            "optim": "sgd",
            "learning_rate": 0.05,
            "max_grad_norm": 0,
            "logging_steps": 1,
            "save_strategy": "no",
            "ddp_find_unused_parameters": False,
            "per_device_train_batch_size": 20 // WORLD,
            "per_device_eval_batch_size": 20 // WORLD,
        }
        args = hf.TrainingArguments(self.folder / f"{name}-{WORLD}", **settings | changes)
        given = {"train_dataset": self.data, "eval_dataset": self.data, **(given or {})}
        trainer = kind(model or bert(), args, **given)
        trainer.remove_callback(hf.PrinterCallback)
        return trainer

    def train(self, name, model=None, resume=None, **changes):
        trainer, batches = self.trainer(name, model, **changes), []

        def note(module, arguments, inputs):
            if module.training:
                batches.append(inputs["input_ids"].tolist())

        trainer.model.register_forward_pre_hook(note, with_kwargs=True)
        trainer.train(resume and str(self.folder / resume))
        trainer.accelerator.wait_for_everyone()
        history = [entry for entry in trainer.state.log_history if "loss" in entry]
        return {
            "batches": batches,
            "log": history,
            "step": trainer.state.global_step,
            "tokens": trainer.state.num_input_tokens_seen,
            "weights": torch.cat(
                [p.detach().flatten() for p in trainer.model.parameters()]
            ).numpy(),
        }

    def examples(self, shuffle=True, **features):
        """The records in the order that the adapter reads them, for transformers' own Trainer."""
        specs = {name: ss.VarLen(key=key) for name, key in features.items()}
        stream = self.data.batches(1, specs, seed=42, shuffle=shuffle, rank=0)
        rows = [{name: value.tolist()[0] for name, value in b.items()} for b in stream]
        return [{n: v[0] if n == "label" else v for n, v in row.items()} for row in rows]


class OwnLoss(Trainer):
    """The usual subclass, whose compute_loss never calls ours."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = torch.nn.functional.cross_entropy(outputs.logits, labels)
        return (loss, outputs) if return_outputs else loss


class Peek(hf.TrainerCallback):
    def on_step_begin(self, args, state, control, train_dataloader, **others):
        next(iter(train_dataloader))


class ShortEpochs(hf.TrainerCallback):
    def on_step_end(self, args, state, control, **others):
        control.should_epoch_stop = state.global_step % 2 == 0


def summed_loss(outputs, labels, num_items_in_batch):
    losses = torch.nn.functional.cross_entropy(outputs.logits, labels, reduction="sum")
    return losses / num_items_in_batch


def metrics(prediction):
    right = prediction.predictions.argmax(-1) == prediction.label_ids
    return {"accuracy": right.mean(), "rows": len(right), "inputs": len(prediction.inputs)}


def scored(trainer, dataset):
    result = trainer.predict(dataset)
    return {"metrics": trainer.evaluate(), "logits": result.predictions, "labels": result.label_ids}


def tasks():
    """Each task's model, our Trainer's arguments, and the features and collator of the original."""
    tags = {"input_ids": ss.VarLen(), "labels": ss.VarLen(key="tags")}
    classes = {"input_ids": "input_ids", "label": "label"}, hf.DataCollatorWithPadding
    by_token = hf.DataCollatorForTokenClassification
    return {
        "classes": (bert, {}, *classes),
        "causal": (llama, {"features": TEXT}, dict.fromkeys(TEXT, "input_ids"), by_token),
        "tags": (
            lambda: bert(hf.BertForTokenClassification),
            {"features": tags},
            {"input_ids": "input_ids", "labels": "tags"},
            by_token,
        ),
    }


def losses(job):
    """An epoch of steps of 20 rows, however they are divided."""
    once = {"num_train_epochs": 1, "include_num_input_tokens_seen": "non_padding"}
    halves = {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 10 // WORLD}
    for name, (model, given, features, collator) in tasks().items():
        yield name, lambda: job.train(name, model(), given=given, **once, **halves)
        yield f"{name} scored", lambda: scored(job.trainer(name, model(), given=given), job.data)
        if WORLD > 1:
            continue
        original = {
            "train_dataset": job.examples(**features),
            "eval_dataset": job.examples(False, **features),
            "data_collator": collator(tokenizer()),
        }
        settings = {"kind": hf.Trainer, "given": original, "train_sampling_strategy": "sequential"}
        yield f"{name} original", lambda: job.train(name, model(), **settings, **once)
        yield (
            f"{name} original scored",
            lambda: scored(job.trainer(name, model(), **settings), original["eval_dataset"]),
        )
    for name, changes in {
        "subclass": {"kind": OwnLoss},
        "loss function": {"given": {"compute_loss_func": summed_loss}},
        "tokenizer": {"given": {"processing_class": tokenizer()}},
        "collator": {
            "given": {
                "data_collator": hf.DataCollatorWithPadding(tokenizer()),
                "features": {"input_ids": ss.Padded(12), "label": None, "note": None},
            }
        },
    }.items():
        yield name, lambda: job.train(name, **changes, **once)


def pipelines(job):
    """Rows that the server has cut or computed."""
    once, chunks = {"num_train_epochs": 1}, job.data.chunks("input_ids", 16, separator=2)
    applied = {"options": {"apply": ss.Apply("with_labels")}}
    yield "applied", lambda: job.train("p", llama(), given=applied, **once)
    yield "applied scored", lambda: scored(job.trainer("p", llama(), given=applied), job.data)
    given = {"train_dataset": chunks, "features": TEXT}
    yield "chunks", lambda: job.train("p", llama(), given=given, **once)
    if WORLD == 1:
        batches = chunks.batches(1, ["input_ids"], seed=42)
        rows = [b["input_ids"][b.segment_ids["input_ids"] > 0].tolist() for b in batches]
        original = {
            "train_dataset": [dict.fromkeys(TEXT, row) for row in rows],
            "data_collator": hf.DataCollatorForTokenClassification(tokenizer()),
        }
        settings = {"kind": hf.Trainer, "given": original, "train_sampling_strategy": "sequential"}
        yield "chunks original", lambda: job.train("p", llama(), **settings, **once)


def resuming(job):
    saving = {"save_strategy": "steps", "save_steps": 1}
    if WORLD == 1:
        smaller = {"per_device_train_batch_size": 7, "gradient_accumulation_steps": 2}
        yield "same step", lambda: job.train("r", resume="plain-2/checkpoint-8")
        yield "smaller", lambda: job.train("s", resume="plain-2/checkpoint-8", **smaller, **saving)
        yield "smaller again", lambda: job.train("r", resume="s-1/checkpoint-10", **smaller)
        larger = {"per_device_train_batch_size": 60, "max_steps": 13}
        yield "larger", lambda: job.train("r", resume="plain-2/checkpoint-8", **larger)
        afresh = {"ignore_data_skip": True, "seed": 1}
        yield "afresh", lambda: job.train("r", resume="plain-2/checkpoint-8", **afresh)
        return
    masking = {"data_collator": hf.DataCollatorForLanguageModeling(tokenizer())}
    for name, (steps, changes) in {
        "plain": ((6, 8, 18), {}),
        "accumulating": ((2, 3), {"gradient_accumulation_steps": 4}),
        "max_steps": ((4, 7), {"gradient_accumulation_steps": 2, "max_steps": 7}),
        "drop_last": ((5, 7), {"dataloader_drop_last": True}),
        "grouped": ((8,), {"train_sampling_strategy": "group_by_length"}),
        "short epochs": ((2,), {"given": {"callbacks": [ShortEpochs]}}),
        "masking": ((8,), {"given": {**masking, "features": ["input_ids"]}}),
        "callbacks": (
            (8,),
            {"restore_callback_states_from_checkpoint": True, "given": {"callbacks": [Peek]}},
        ),
    }.items():

        def model():
            if name == "masking":
                return bert(hf.BertForMaskedLM, dropout=0.1)
            return bert()

        yield name, lambda: job.train(name, model(), **saving, **changes)
        for step in steps:
            checkpoint = f"{name}-2/checkpoint-{step}"
            yield f"{name} from {step}", lambda: job.train("r", model(), checkpoint, **changes)


def evaluating(job):
    def several():
        given = {
            "eval_dataset": {"all": job.data, "one": job.data.take(1), "some": job.data.take(23)},
            "compute_metrics": metrics,
        }
        during = {"eval_strategy": "epoch", "num_train_epochs": 1}
        trainer = job.trainer("e", given=given, include_for_metrics=["inputs"], **during)
        trainer.train()
        return {k: v for entry in trainer.state.log_history for k, v in entry.items()}

    def by_batch():
        seen = []

        def count(prediction, compute_result):
            seen.extend(prediction.label_ids.tolist())
            return {"rows": len(seen)} if compute_result else None

        given = {"compute_metrics": count}
        return job.trainer("e", given=given, batch_eval_metrics=True).evaluate()

    def unlabelled():
        trainer = job.trainer("e", given={"features": ["input_ids", "label"]})
        return tuple(trainer.predict(job.data.rename({"label": None}))[:2])

    def generated():
        class Generating(Trainer, hf.Seq2SeqTrainer):
            pass

        torch.manual_seed(0)
        sizes = {"d_model": 8, "d_ff": 8, "d_kv": 8, "num_layers": 1, "num_heads": 1}
        config = hf.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
        args = hf.Seq2SeqTrainingArguments(
            job.folder / "g",
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
            predict_with_generate=True,
            generation_max_length=4,
            per_device_eval_batch_size=20 // WORLD,
        )
        trainer = Generating(hf.T5ForConditionalGeneration(config), args, features=TEXT)
        return tuple(trainer.predict(job.data.take(21)))

    yield from {f.__name__: f for f in (several, by_batch, unlabelled, generated)}.items()


def alone(job):
    def bytes_from(step):
        with Relay(SimpleNamespace(port=int(job.url.rpartition(":")[2]))) as relay:
            given = {"train_dataset": ss.Client(relay.url).dataset("text")}
            job.train("r", resume=f"plain-2/checkpoint-{step}", given=given)
            return relay.bytes

    def regression():
        features = {"input_ids": None, "label": ss.Fixed(key="score", dtype="float64")}
        return job.train("x", bert(num_labels=1), given={"features": features}, max_steps=2)

    def masked(method):
        image = ss.Image(8, on_error="mask", scale=1 / 255, layout="CHW", key="image")
        sizes = {"image_size": 8, "patch_size": 4, "num_labels": 3, **SIZES}
        model = hf.ViTForImageClassification(hf.ViTConfig(**sizes))
        given = {
            "features": {"pixel_values": image, "label": None},
            "compute_metrics": lambda prediction: {"rows": len(prediction.label_ids)},
        }
        return getattr(job.trainer("x", model, given=given), method)(job.data)

    def foreign():
        examples = job.examples(input_ids="input_ids", label="label")
        given = {"train_dataset": examples, "processing_class": tokenizer()}
        return job.train("foreign", given=given, max_steps=1, save_strategy="steps")

    yield from {f.__name__: f for f in (regression, foreign)}.items()
    for step in (12, 17):
        yield f"bytes from {step}", lambda: bytes_from(step)
    yield "masked evaluate", lambda: masked("evaluate")
    yield "masked predict", lambda: masked("predict")
    for name, changes in {
        "seed": {"seed": 7},
        "data_seed": {"seed": 1, "data_seed": 7},
        "other order": {"seed": 7, "resume": "plain-2/checkpoint-8"},
        "other data": {
            "given": {"train_dataset": job.data.take(50)},
            "resume": "plain-2/checkpoint-8",
        },
        "no position": {"resume": "foreign-1/checkpoint-1"},
        "unused": {"given": {"features": ["note"]}},
        "text": {"remove_unused_columns": False},
        "wrapped": {"given": {"train_dataset": TorchDataset(job.data, 4)}},
        "pack": {"given": {"options": {"pack": 16}}},
        "rank": {"given": {"options": {"rank": 0}}},
        "split_batches": {"accelerator_config": {"split_batches": True}},
    }.items():
        yield name, lambda: job.train("x", **changes, max_steps=1)


def main(url, folder):
    if WORLD > 1:  # A file, as the default store would listen on every interface.
        store, rank = f"file://{folder}/store", int(os.environ["RANK"])
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=WORLD)
    job, results = Job(url, folder), {}
    for scenarios in (losses, pipelines, resuming, evaluating, *[alone] * (WORLD == 1)):
        for name, run in scenarios(job):
            try:
                results[name] = run()
            except ss.ShardserveError as error:
                traceback.print_exc()
                results[name] = f"{type(error).__name__}: {error}"
    (folder / f"{os.environ.get('RANK', 'alone')}.pickle").write_bytes(pickle.dumps(results))
    if WORLD > 1:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
