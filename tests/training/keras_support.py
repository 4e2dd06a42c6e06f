"""A Keras model that reports which records it was trained on, and in which step."""

import contextlib

import keras
import numpy as np
from keras import ops

RECORDS = 101


class Seen(keras.metrics.Metric):
    """For each step of an epoch, the weight of each record. The labels are the records' ids."""

    def __init__(self):
        super().__init__(name="seen")
        self.table = self.add_variable((32, RECORDS), "zeros", name="table")
        self.step = self.add_variable((), "zeros", name="step")

    def update_state(self, y_true, y_pred, sample_weight=None):
        records = ops.one_hot(ops.cast(ops.reshape(y_true, (-1,)), "int32"), RECORDS)
        weights = ops.sum(records * ops.reshape(sample_weight, (-1, 1)), axis=0)
        self.table.assign_add(ops.outer(ops.one_hot(ops.cast(self.step, "int32"), 32), weights))
        self.step.assign_add(1)

    def result(self):
        return ops.sum(self.table)


class CrashError(Exception):
    pass


class Log(keras.callbacks.Callback):
    """Each epoch's steps, as sorted ids. It fails before the epoch `crash` is saved."""

    def __init__(self, seen, crash):
        super().__init__()
        self.seen, self.crash, self.epochs = seen, crash, []

    def on_epoch_end(self, epoch, logs=None):
        if epoch == self.crash:
            raise CrashError
        table = np.array(ops.convert_to_numpy(self.seen.table.value)).astype(int)
        self.epochs.append([np.repeat(np.arange(RECORDS), s).tolist() for s in table if s.any()])


def trained_on(data, backup=None, crash=None, together=1, callbacks=(), **options):
    """Fit a new model, and give the ids of each step of each epoch that it completed."""
    model, seen = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]), Seen()
    model.compile("sgd", "mae", weighted_metrics=[seen], steps_per_execution=together)
    log = Log(seen, crash)
    saving = [keras.callbacks.BackupAndRestore(str(backup))] if backup else []
    with contextlib.suppress(CrashError):
        model.fit(data, callbacks=[log, *saving, *callbacks], verbose=0, **{"epochs": 3, **options})
    return log.epochs
