"""A task says what a label is, for any module."""

import pytest
import torch
import torch.nn.functional as F
from helpers import close, dataset, loader, trainer, weights
from torch import nn
from torch.utils.data import TensorDataset

import lightning_noisy as ln
from lightning_noisy.tasks import BinaryTask, MulticlassTask, MultiLabelTask


def fit(make, width, labels, task=None, callbacks=()):
    torch.manual_seed(0)
    module, runner = make(nn.Linear(6, width)), trainer(*callbacks)
    module.label_task = task or module.label_task
    data = loader(TensorDataset(dataset().tensors[0], labels))
    runner.fit(module, data, data)
    return weights(module), dict(runner.callback_metrics) | runner.test(module, data, verbose=False)[0]


@pytest.mark.parametrize("task", [BinaryTask(), MultiLabelTask(3)], ids=lambda task: type(task).__name__)
def test_the_base_module_with_a_task_equals_that_tasks_module_with_no_noise(task):
    tags, rates = F.one_hot(dataset().tensors[1]), {"positive_rate": 0.0, "negative_rate": 0.0}
    method, width, classes, labels = (
        (ln.BinaryNoisyClassifier, 1, 2, tags[:, 0].float())
        if task.single_label
        else (ln.MultiLabelNoisyClassifier, 3, 3, tags)
    )
    ours, logs = fit(lambda network: ln.NoisyClassifier(network, classes), width, labels, task)
    theirs, expected = fit(lambda network: method(network, num_classes=classes, **rates), width, labels)
    close(ours, theirs)
    for name in ("val_loss", "val_accuracy", "test_loss", "test_f1"):
        close(logs[name], expected[name])


def test_a_new_task_needs_no_change_to_any_method():
    class Letters(MulticlassTask):
        def read_labels(self, labels, name):
            return labels - ord("a")

    labels = dataset().tensors[1]

    def make(network):
        return ln.CoTeachingModule(network, None, 3)

    ours, logs = fit(make, 3, labels + ord("a"), Letters(), [ln.ELRCallback()])
    theirs, expected = fit(make, 3, labels, None, [ln.ELRCallback()])
    assert torch.equal(ours, theirs)
    assert logs == expected


@pytest.mark.parametrize(
    ("task", "logits", "predicted", "confidence"),
    [
        (MulticlassTask(), [[0.0, 0.693147, 0]], [1], [0.5]),
        (BinaryTask(), [[-1.098612]], [0], [0.75]),
        (MultiLabelTask(2), [[1.098612, -3]], [[1, 0]], [0.75]),
    ],
)
def test_predictions_have_their_worked_values(task, logits, predicted, confidence):
    labels, sure = task.predict(task.read_logits(torch.tensor(logits)))
    assert labels.tolist() == predicted
    close(sure, confidence)


def test_loading_under_another_task_is_reported():
    module, runner = ln.NoisyClassifier(nn.Linear(6, 1), 2), trainer()
    module.label_task = BinaryTask()
    runner.fit(module, loader(dataset(classes=2)))
    runner.save_checkpoint("a.ckpt")
    with pytest.warns(UserWarning, match="read by BinaryTask, and this module has MulticlassTask"):
        ln.NoisyClassifier.load_from_checkpoint("a.ckpt", model=nn.Linear(6, 1))
