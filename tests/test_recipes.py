import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import torchvision
import yaml
from helpers import trainer as quiet_trainer

from lightning_noisy import LabelAuditCallback, NoisyClassifier
from lightning_noisy._lightning._cli import lightning_cli
from lightning_noisy.data import TorchvisionDataModule
from lightning_noisy.networks import MLP, CifarResNet
from lightning_noisy.noise import CIFAR10_CLASS_MAP

ROOT = Path(__file__).parents[1]
RECIPES = sorted((ROOT / "recipes").glob("*.yaml"))
SIZE = 400
CLEAN = np.arange(SIZE) % 10
HUMAN = (CLEAN + (np.arange(SIZE) < 100)) % 10


@pytest.fixture(autouse=True)
def fake_datasets(monkeypatch):
    def fake(shape, convert):
        def dataset(root, train, download):
            size = SIZE if train else 20
            pixels = np.random.default_rng(size).integers(256, size=(size, *shape), dtype=np.uint8)
            return SimpleNamespace(data=convert(pixels), targets=CLEAN[:size].tolist())

        return dataset

    monkeypatch.setattr(torchvision.datasets, "MNIST", fake((28, 28), torch.from_numpy))
    monkeypatch.setattr(torchvision.datasets, "CIFAR10", fake((32, 32, 3), np.asarray))
    Path("data").mkdir()
    torch.save({"clean_label": CLEAN, "worse_label": HUMAN}, "data/CIFAR-10_human.pt")


def everything(loader):
    return loader.dataset.__getitems__(list(range(len(loader.dataset))))


def training_labels(**arguments):
    return everything(TorchvisionDataModule("CIFAR10", validation_share=0, **arguments).train_dataloader())[1].numpy()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_trains(recipe):
    short = {"max_steps": 2, "limit_val_batches": 1, "num_sanity_val_steps": 1, "accelerator": "cpu", "devices": 1}
    words = [f"--trainer.{name}={value}" for name, value in short.items()]
    trainer = lightning_cli(["fit", "--config", str(recipe), "--data.batch_size=4", *words]).trainer
    assert trainer.global_step == 2
    assert trainer.callback_metrics["train_loss"].isfinite()
    assert all(weight.isfinite().all() for weight in trainer.lightning_module.parameters())


def test_every_recipe_is_listed_and_says_that_it_is_not_reproduced():
    page = (ROOT / "docs/recipes.md").read_text(encoding="utf-8")
    assert RECIPES
    for recipe in RECIPES:
        assert recipe.read_text(encoding="utf-8").startswith("# Not reproduced at full length")
        assert f"`{recipe.name}`" in page


def test_the_mnist_schedule_is_flat_and_then_falls_linearly():
    config = yaml.safe_load((ROOT / "recipes/mnist-jocor.yaml").read_text(encoding="utf-8"))
    optimizer = torch.optim.Adam([torch.zeros(1, requires_grad=True)])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, **config["model"]["init_args"]["lr_scheduler"]["init_args"]
    )
    for epoch in range(config["trainer"]["max_epochs"]):
        assert scheduler.get_last_lr()[0] == pytest.approx(1e-3 * min(1, (200 - epoch) / 120), abs=1e-5)
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize(
    ("noise", "share"), [("symmetric", 0.4), ("pair-flip", 0.4), ("class-map", 0.2), ("instance", 0.4)]
)
def test_noise_is_planted_by_name(noise, share):
    labels = training_labels(noise=noise, noise_rate=0.4)
    wrong = labels != CLEAN
    assert wrong.mean() == pytest.approx(share, abs=0.07)
    flips = set(zip(CLEAN[wrong].tolist(), labels[wrong].tolist(), strict=True))
    assert (flips == set(CIFAR10_CLASS_MAP.items())) == (noise == "class-map")
    assert (flips == {(c, (c + 1) % 10) for c in range(10)}) == (noise == "pair-flip")
    assert (labels == training_labels(noise=noise, noise_rate=0.4)).all()
    assert (labels != training_labels(noise=noise, noise_rate=0.4, seed=1)).any()


def test_validation_is_noisy_and_held_out_and_the_test_set_is_clean():
    np.save("shifted.npy", (CLEAN + 1) % 10)
    data = TorchvisionDataModule("MNIST", label_file="shifted.npy", augment=False, standardise=False)
    (train, labels), (held, held_labels) = everything(data.train_dataloader()), everything(data.val_dataloader())
    assert (len(train), len(held)) == (360, 40)
    assert torch.equal(labels, (data.true_labels + 1) % 10)
    original = torchvision.datasets.MNIST("data", True, False).data.flatten(1) / 255
    rows = torch.cdist(torch.cat([train, held]).flatten(1), original).argmin(1)
    assert sorted(rows.tolist()) == list(range(SIZE))
    assert torch.equal(held_labels, (rows[360:] + 1) % 10)
    assert everything(data.test_dataloader())[1].tolist() == CLEAN[:20].tolist()


def test_only_training_pictures_are_augmented():
    data = TorchvisionDataModule("CIFAR10")
    train, held = data.train_dataloader(), data.val_dataloader()
    pictures = everything(train)[0]
    assert pictures.shape == (360, 3, 32, 32)
    assert (pictures.mean().item(), pictures.std().item()) == pytest.approx((0, 1), abs=0.02)
    assert not torch.equal(pictures, everything(train)[0])
    assert torch.equal(everything(held)[0], everything(held)[0])


def test_the_test_pictures_can_be_predicted():
    batches = quiet_trainer().predict(NoisyClassifier(MLP(784, 10), 10), TorchvisionDataModule("MNIST", batch_size=8))
    assert [len(batch) for batch in batches] == [8, 8, 4]


def test_an_audit_of_the_pictures_names_the_datasets_rows():
    data = TorchvisionDataModule("MNIST", noise="symmetric", noise_rate=0.2)
    quiet_trainer(LabelAuditCallback(out="audit")).fit(NoisyClassifier(MLP(784, 10), 10), data)
    issues = pd.read_csv("audit/issues.csv")
    assert sorted(issues["index"]) == data.split.fitted.tolist()
    assert issues["given_label"].tolist() == data.source.train.labels[issues["index"].tolist()].tolist()


def test_label_files():
    np.savez("labels.npz", only=HUMAN)
    torch.save(torch.from_numpy(HUMAN), "tensor.pt")
    torch.save(HUMAN.astype("int16"), "array.pt")
    for file in ("labels.npz", "tensor.pt", "array.pt"):
        assert (training_labels(label_file=file) == HUMAN).all()
    assert (training_labels(label_file="data/CIFAR-10_human.pt", label="worse_label") == HUMAN).all()


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize("file", ["object.pt", "inside.pt", "object.npy", "cut.pt", "cut.npz"])
def test_a_label_file_with_anything_but_numbers_is_refused(file):
    torch.save({"labels": MakesAFolder()}, "object.pt")
    torch.save(np.array([1, "a"], dtype=object), "inside.pt")
    np.save("object.npy", np.array([MakesAFolder()]))
    for name in ("cut.pt", "cut.npz"):
        Path(name).write_bytes(Path("data/CIFAR-10_human.pt").read_bytes()[:200])
    with pytest.raises(ValueError, match="damaged, or holds objects"):
        training_labels(label_file=file)
    assert not Path("made").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "cifar"}, "'CIFAR10'"),
        ({"noise": "symmetric"}, "go together"),
        ({"noise_rate": 0.2}, "go together"),
        ({"noise": "symmetric", "noise_rate": 40}, "pass 0.4"),
        ({"noise": "symmetric", "noise_rate": 0.2, "label_file": "short.npy"}, "not both"),
        ({"name": "CIFAR100", "noise": "class-map", "noise_rate": 0.2}, "pair-flip"),
        ({"label": "worse_label"}, "Pass that file"),
        ({"label_file": "data/CIFAR-10_human.pt", "label": "worst"}, "clean_label, worse_label"),
        ({"label_file": "data/CIFAR-10_human.pt"}, "must name an array"),
        ({"label_file": "short.npy"}, "has 5 labels"),
        ({"label_file": "short.npy", "label": "y"}, "leave out"),
        ({"label_file": "large.npy"}, "out of range"),
    ],
)
def test_bad_arguments(arguments, message):
    np.save("short.npy", CLEAN[:5])
    np.save("large.npy", CLEAN + 1)
    with pytest.raises(ValueError, match=message):
        TorchvisionDataModule(**{"name": "CIFAR10"} | arguments).train_dataloader()


@pytest.mark.parametrize(("depth", "weights"), [(18, 11_173_962), (34, 21_282_122)])
def test_the_resnet_is_the_usual_one_for_cifar(depth, weights):
    with torch.device("meta"):
        network = CifarResNet(10, depth)
        assert network.body[:5](torch.empty(2, 3, 32, 32)).shape == (2, 512, 4, 4)
    assert sum(weight.numel() for weight in network.parameters()) == weights
