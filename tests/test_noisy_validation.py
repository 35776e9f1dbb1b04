"""What monitors a loss on noisy validation labels must not pick a model from before robust training's gains."""

import pytest
import torch
import torch.nn.functional as F
from helpers import UserModule, close, loader, trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from pandas import read_csv
from scripts import clusters, planted
from torch.overrides import _get_current_function_mode
from torch.utils.data import TensorDataset

import lightning_noisy as ln
from lightning_noisy.noise import pair_flip_transition


class Validated(UserModule):
    def __init__(self, name="val_loss", loss=F.cross_entropy):
        super().__init__()
        self.name, self.loss = name, loss

    def training_step(self, batch, batch_idx):
        self.log("train_loss", loss := super().training_step(batch, batch_idx), on_epoch=True, on_step=False)
        return loss

    def validation_step(self, batch, batch_idx):
        logits, labels = self(batch[0]), batch[1]
        self.log_dict({self.name: self.loss(logits, labels), "val_error": (logits.argmax(1) != labels).float().mean()})


def fit(module, *callbacks, is_clean=False, **flags):
    clean, noisy = planted(pair_flip_transition(3, 0.3), 1500)
    order = torch.randperm(1500)
    training, validation = (
        TensorDataset(clusters(clean)[order], own[order]) for own in (noisy, [noisy, clean][is_clean])
    )
    fitter = trainer(ln.RobustTrainingCallback(), *callbacks, **{"max_epochs": 6, "enable_checkpointing": True} | flags)
    fitter.fit(module, loader(training, 50), loader(validation, 500))
    return fitter, validation.tensors


LOSSES = {
    "val_loss": F.cross_entropy,
    "nll": lambda logits, labels: F.nll_loss(logits.log_softmax(1), labels),
    "val/Loss": lambda logits, labels: F.cross_entropy(input=logits, target=labels, reduction="sum"),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_best_checkpoint_is_one_that_has_left_the_noise_out(name):
    saver, module = ModelCheckpoint(".", monitor=name), Validated(name, LOSSES[name])
    fit(module, saver, EarlyStopping(name, patience=2))
    module.load_state_dict(torch.load(saver.best_model_path)["state_dict"])
    assert module(clusters(torch.arange(300) % 3)).softmax(1).amax(1).mean() > 0.9


def test_the_logger_keeps_the_users_own_loss_and_other_metrics_are_left_alone():
    savers = [ModelCheckpoint(name, monitor=name, every_n_epochs=6) for name in ("val_loss", "val_error", "train_loss")]
    fitter, (inputs, labels) = fit(module := Validated(), *savers, logger=CSVLogger("."))
    logged = read_csv(f"{fitter.logger.log_dir}/metrics.csv").ffill().iloc[-1]
    close(logged["val_loss"], F.cross_entropy(module(inputs), labels).item())
    # The entropy of labels that are flipped three times in ten.
    close(logged["robust/val_loss"], 0.611, 0.03)
    assert logged["val_loss"] > 1
    close([own.best_model_score for own in savers], logged[["robust/val_loss", "val_error", "train_loss"]].tolist())
    close(logged["robust/val_agreement"], 1 - logged["val_error"])


def test_clean_validation_labels_are_scored_as_they_are():
    fitter, (inputs, labels) = fit(module := Validated(), ModelCheckpoint(".", monitor="val_loss"), is_clean=True)
    close(fitter.callback_metrics["val_loss"], F.cross_entropy(module(inputs), labels).item())


@pytest.mark.parametrize(("spoiled", "told"), [(False, "about its best"), (True, "in epoch 4, so a checkpoint")])
def test_the_closing_message_says_whether_an_earlier_epoch_agreed_with_more_labels(spoiled, told, monkeypatch):
    def loss(logits, labels):
        # Only the fifth epoch is scored as it is.
        return F.cross_entropy(-logits if spoiled and module.current_epoch != 4 else logits, labels)

    said, module = [], Validated(loss=loss)
    monkeypatch.setattr("lightning_noisy.callbacks._robust_training.rank_zero_info", said.append)
    fit(module)
    assert told in said[-1]


def test_a_fault_in_validation_leaves_nothing_behind():
    with pytest.raises(ZeroDivisionError):
        fit(Validated(loss=lambda *_: 1 / 0))
    assert _get_current_function_mode() is None
