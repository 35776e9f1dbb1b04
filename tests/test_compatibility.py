"""Files stored by a release, which every later one must open."""

import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from test_contract import METHODS, OPTIONS

from lightning_noisy.app.cli import main
from lightning_noisy.app.run._run import make_job
from lightning_noisy.core._checkpoint import load_method, save_method
from lightning_noisy.networks import MLP
from lightning_noisy.testing import Subject
from lightning_noisy.testing._problems import FEATURES, Problem
from lightning_noisy.testing._resume import _SeedEachEpoch
from lightning_noisy.workflow import Settings, label

STORED = Path(__file__).parent / "stored" / "1"
# From the stored predictions, by the present recipe.
WORKED_OUT_AGAIN = {"RobustTrainingCallback": ["/memory/likelihoods", "/memory/pulls"]}
LATER = ("CrowdCallback", "FineTuningModule", "ProMixModule", "SOPCallback")
RELEASED = [method for method in METHODS if method.__name__ not in LATER]
RUN = ["run", "clusters.npz", "--out", "run", "--epochs", "4"]


def build(method):
    subject = Subject(method, **OPTIONS.get(method.__name__, {}), hidden=4)
    return subject.build(Problem(size=32, num_classes=3))


def tensors(saved, path=""):
    if isinstance(saved, dict | list | tuple):
        for key, value in saved.items() if isinstance(saved, dict) else enumerate(saved):
            yield from tensors(value, f"{path}/{key}")
    elif torch.is_tensor(saved):
        yield path, saved


@pytest.mark.parametrize("method", RELEASED, ids=lambda method: method.__name__)
def test_a_stored_checkpoint_opens_whole_and_resumes(method):
    path, fit = STORED / f"{method.__name__}.ckpt", build(method)
    checkpoint = torch.load(path, weights_only=True)
    saved = checkpoint["lightning_noisy"] if fit.method is fit.module else checkpoint["callbacks"][fit.method.state_key]
    load_method(fit.method, saved)
    restored = [values for _, values in tensors(save_method(fit.method))]
    lost = [name for name, values in tensors(saved) if not any(values is own for own in restored)]
    assert lost == WORKED_OUT_AGAIN.get(method.__name__, [])
    fit.run([_SeedEachEpoch()], resume=path)
    assert fit.trainer.global_step == checkpoint["global_step"] + 4
    assert fit.weights.isfinite().all()
    if fit.method is fit.module:
        classes = fit.problem.num_classes
        loaded = method.load_from_checkpoint(path, model=MLP(FEATURES, classes, 4), weights_only=True)
        assert torch.equal(loaded.model.head.weight, checkpoint["state_dict"]["model.head.weight"])


def test_a_stored_run_folder_labels_new_data_and_is_recognised_as_finished(tmp_path):
    shutil.copytree(STORED / "folder", tmp_path, dirs_exist_ok=True)
    main(["label", "run", "clusters.npz", "--out", "again.csv"])
    names = [
        [line.split(",")[:3] for line in Path(name).read_text().splitlines()] for name in ("again.csv", "labels.csv")
    ]
    assert names[0] == names[1]
    before = Path("run/issues.csv").read_bytes()
    main(RUN)
    assert Path("run/issues.csv").read_bytes() == before


def test_stored_runs_on_sentences_and_masks_label_new_data_and_know_their_own(tmp_path):
    shutil.copytree(STORED.parent / "model-2" / "position_runs", tmp_path, dirs_exist_ok=True)
    assert label("tagger", "words.conll").read_text() == Path("labels.conll").read_text()
    drawn = label("unet", "pictures/images/00.png") / "00.png"
    assert Image.open(drawn).tobytes() == Image.open("labels.png").tobytes()
    for data, out in (("words.conll", "tagger"), ("pictures", "unet")):
        make_job(Settings(data, out), print)
