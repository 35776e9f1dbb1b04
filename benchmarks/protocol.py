"""One benchmark run: a dataset, a method and a seed, to a dict of figures."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from data import Data, Rows
from lightning.pytorch import Callback, Trainer
from pretrained import resnet
from torch import Tensor, nn
from torch.utils.data import DataLoader

import lightning_noisy as ln
from lightning_noisy import losses
from lightning_noisy.augment import ImageAugmentation
from lightning_noisy.networks import MLP, CifarResNet, SmallCNN
from lightning_noisy.parts import evaluating
from lightning_noisy.testing._subject import PlainModule

QUIET = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)

# Callbacks go on a module that knows nothing of the library.
CALLBACKS: dict[str, Callable[[Data], list[Callback]]] = {
    "ce": lambda data: [ln.LabelAuditCallback()],
    "auto": lambda data: [ln.RobustTrainingCallback()],
    "pes": lambda data: [ln.PESCallback(true_labels=data.true)],
    "self-paced": lambda data: [ln.SelfPacedCallback(true_labels=data.true)],
    "self-paced-geometric": lambda data: [ln.SelfPacedCallback("geometric", true_labels=data.true)],
    "sop": lambda data: [ln.SOPCallback()],
    "sop-plus": lambda data: [ln.SOPCallback(consistency=0.9, balance=0.1)],
    "elr": lambda data: [ln.ELRCallback()],
    "joint-optimization": lambda data: [ln.JointOptimizationCallback()],
    "selfie": lambda data: [ln.SELFIECallback()],
    "gce": lambda data: [ln.RobustLossCallback(losses.GCELoss())],
    "sce": lambda data: [ln.RobustLossCallback(losses.SCELoss())],
    "nce-rce": lambda data: [ln.RobustLossCallback(losses.NCERCELoss())],
    "mae": lambda data: [ln.RobustLossCallback(losses.MAELoss())],
    "soft-bootstrap": lambda data: [ln.RobustLossCallback(losses.SoftBootstrapLoss())],
    "hard-bootstrap": lambda data: [ln.RobustLossCallback(losses.HardBootstrapLoss())],
    "label-smoothing": lambda data: [ln.RobustLossCallback(losses.LabelSmoothingLoss())],
}


def one(kind: type, **arguments: Any) -> Callable[..., ln.NoisyClassifier]:
    return lambda data, net, **common: kind(net(), true_labels=data.true, **arguments, **common)


def two(kind: type, **arguments: Any) -> Callable[..., ln.NoisyClassifier]:
    return lambda data, net, **common: kind(net(), net(), true_labels=data.true, **arguments, **common)


def data_driven(data: Data, net: Callable[[], nn.Module], **common: Any) -> ln.NoisyClassifier:
    """The one method defined by a small set of true labels: it gets a thousand."""
    trusted = torch.where(torch.arange(len(data.y), device=data.y.device) < 1000, data.true, -100)
    return one(ln.MentorNetModule, trusted_labels=trusted)(data, net, **common)


MODULES: dict[str, Callable[..., ln.NoisyClassifier]] = {
    "t-revision": lambda data, net, **common: ln.TRevisionModule(net(), **common),
    "elr-plus": two(ln.ELRPlusModule),
    "decoupling": two(ln.DecouplingModule),
    "co-teaching": two(ln.CoTeachingModule),
    "co-teaching-true-rate": lambda data, net, **common: two(ln.CoTeachingModule)(
        data, net, noise_rate=data.noise_rate, **common
    ),
    "co-teaching-plus": two(ln.CoTeachingPlusModule),
    "jocor": two(ln.JoCoRModule),
    "mentornet": one(ln.MentorNetModule),
    "mentornet-data-driven": data_driven,
    "pes-semi": one(ln.PESSemiModule),
    "dividemix": two(ln.DivideMixModule),
    "promix": two(ln.ProMixModule),
}


class Curves(Callback):
    """Scores every epoch. Nothing here reaches the training."""

    def __init__(self, data: Data) -> None:
        self.data = data
        self.best = (-1.0, 0, 0.0)
        self.best_of_first: float | None = None
        self.logged: dict[str, list[float]] = {}

    def recalls(self, module: nn.Module) -> Tensor:
        right = predict(module, self.data.x_test).argmax(1) == self.data.y_test
        return self.data.y_test.bincount(right.float()) / self.data.y_test.bincount()

    def accuracy(self, module: nn.Module) -> float:
        return float((predict(module, self.data.x_test).argmax(1) == self.data.y_test).float().mean())

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        logits = predict(module, self.data.x_val)
        noisy = module.noisy_log_probs(logits) if isinstance(module, ln.NoisyClassifier) else logits
        score = float((noisy.argmax(1) == self.data.y_val).float().mean())
        if score > self.best[0]:
            self.best = (score, trainer.current_epoch, self.accuracy(module))
            self.best_of_first = self.accuracy(module.model) if hasattr(module, "peer") else None
        for name, value in trainer.callback_metrics.items():
            self.logged.setdefault(name, []).append(round(float(value), 4))


def predict(module: nn.Module, inputs: Tensor) -> Tensor:
    with torch.no_grad(), evaluating(module):
        return torch.cat([module(part) for part in inputs.split(1000)])


def run(data: Data, method: str, seed: int, network: str = "mlp") -> dict[str, Any]:
    """Train and score: ``last`` is the model as ``fit`` leaves it, ``best`` the epoch that the held-out rows pick."""
    torch.manual_seed(seed)
    make, options, epochs, batch_size = SETUPS[network](data)
    if method in CALLBACKS:
        module, callbacks = PlainModule(make(), **options), CALLBACKS[method](data)
    else:
        module, callbacks = MODULES[method](data, make, num_classes=data.num_classes, **options), []
    curves = Curves(data)
    trainer = Trainer(
        max_epochs=epochs,
        callbacks=[*callbacks, curves],
        num_sanity_val_steps=0,
        devices=1,
        accelerator=data.x.device.type,
        **QUIET,
    )
    train = DataLoader(Rows(data.x, data.y), batch_size, shuffle=True, collate_fn=tuple)
    # Only a method that is defined by its use of the held-out rows gets them.
    validation = DataLoader(Rows(data.x_val, data.y_val), 1000, collate_fn=tuple) if hasattr(module, "best") else None
    start = time.perf_counter()
    trainer.fit(module, train, validation)
    module.to(data.x.device)
    result = {
        "seconds": round(time.perf_counter() - start),
        "true_rate": data.noise_rate,
        "last": curves.accuracy(module),
        "best": curves.best[2],
        "best_epoch": curves.best[1],
        "worst_recall": float(curves.recalls(module).min()),
    }
    if curves.best_of_first is not None:
        result["best_of_first_network"] = curves.best_of_first
    for callback in callbacks:
        if isinstance(callback, ln.LabelAuditCallback):
            flagged, wrong = callback.result.flagged, (data.y != data.true).cpu()
            result["f1"] = float(2 * (flagged & wrong).sum() / (flagged.sum() + wrong.sum()).clamp_min(1))
    result |= {name: values[-1] for name, values in curves.logged.items()}
    result |= {f"{name}_curve": curves.logged[name] for name in ("divergence",) if name in curves.logged}
    return {name: round(value, 4) if isinstance(value, float) else value for name, value in result.items()}


Setup = tuple[Callable[[], nn.Module], dict[str, Any], int, int]


def mlp(data: Data) -> Setup:
    """One hidden layer of 256, Adam at 1e-3, batch 128, 40 epochs."""
    adam = partial(torch.optim.Adam, lr=1e-3, fused=True)
    return partial(MLP, data.x.shape[1], data.num_classes), {"optimizer": adam}, 40, 128


class RandomFlip(nn.Module):
    def forward(self, pictures: Tensor) -> Tensor:
        if not self.training:
            return pictures
        return torch.where(torch.rand_like(pictures[:, :1, :1, :1]) < 0.5, pictures.flip(3), pictures)


def cnn(data: Data) -> Setup:
    """A small convolutional network on Fashion-MNIST: SGD with momentum and a cosine schedule, shifts and flips."""
    options = {
        "optimizer": partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=5e-4),
        "lr_scheduler": partial(torch.optim.lr_scheduler.CosineAnnealingLR, T_max=30),
    }
    return (
        lambda: nn.Sequential(nn.Unflatten(1, (1, 28, 28)), RandomFlip(), SmallCNN(1, data.num_classes, 16)),
        options,
        30,
        64,
    )


def fine_tuning(data: Data) -> Setup:
    """A pretrained ResNet-18 at 64 pixels: AdamW at 5e-4, batch 64, five epochs."""
    return partial(resnet, data.num_classes), {"optimizer": partial(torch.optim.AdamW, lr=5e-4, fused=True)}, 5, 64


class InTraining(nn.Sequential):
    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs) if self.training else inputs


def from_scratch(data: Data) -> Setup:
    """recipes/cifar10n-robust-training.yaml cut to 20 epochs and a ResNet-18."""
    options = {
        "optimizer": partial(torch.optim.SGD, lr=0.02, momentum=0.9, weight_decay=5e-4),
        "lr_scheduler": partial(torch.optim.lr_scheduler.CosineAnnealingLR, T_max=20, eta_min=2e-4),
    }
    augment = InTraining(ImageAugmentation(flip=True))
    return lambda: nn.Sequential(augment, CifarResNet(data.num_classes, depth=18)), options, 20, 128


SETUPS: dict[str, Callable[[Data], Setup]] = {"mlp": mlp, "cnn": cnn, "pretrained": fine_tuning, "resnet": from_scratch}
