"""Learn MNIST with Hugging Face's Trainer, alone or under torchrun. Run it again to resume.

shardserve serve mnist=PATH &
python examples/train_huggingface.py http://127.0.0.1:8000 checkpoints
"""

import sys
from pathlib import Path

import transformers
from transformers.trainer_utils import get_last_checkpoint

import shardserve_client as ss
from shardserve_client.huggingface import Trainer

FEATURES = {
    "pixel_values": ss.Fixed((1, 28, 28), key="image_floats"),
    "label": ss.Fixed(key="image_class"),
}


def accuracy(prediction: transformers.EvalPrediction) -> dict[str, float]:
    right = prediction.predictions.argmax(-1) == prediction.label_ids
    return {"accuracy": right.mean(), "records": len(right)}


def main(url: str, checkpoints: Path) -> None:
    transformers.set_seed(0)
    config = transformers.ResNetConfig(
        num_channels=1,
        embedding_size=32,
        hidden_sizes=[32, 64],
        depths=[1, 1],
        layer_type="basic",
        num_labels=10,
    )
    args = transformers.TrainingArguments(
        checkpoints,
        num_train_epochs=4,
        per_device_train_batch_size=32,
        learning_rate=3e-3,
        save_strategy="epoch",
        save_total_limit=1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    parts = ss.Client(url).dataset("mnist").split({"train": 0.8, "test": 0.2})
    trainer = Trainer(
        transformers.ResNetForImageClassification(config),
        args,
        train_dataset=parts["train"],
        eval_dataset=parts["test"],
        features=FEATURES,
        compute_metrics=accuracy,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(get_last_checkpoint(checkpoints) if checkpoints.exists() else None)

    metrics = trainer.evaluate()
    print(f"accuracy {metrics['eval_accuracy']:.3f} on {metrics['eval_records']} records")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
