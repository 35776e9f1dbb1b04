"""Files stored by a release, which every later one must open whole and go on training from."""

import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from stored_fits import CASES, CHECKPOINTS, STORED, name_of
from test_contract import subject_of

import lightning_noisy as ln
from lightning_noisy.app.cli import main
from lightning_noisy.app.run import Job
from lightning_noisy.core import load_method, save_method
from lightning_noisy.networks import MLP
from lightning_noisy.testing._problems import FEATURES, Problem
from lightning_noisy.testing._resume import _SeedEachEpoch
from lightning_noisy.workflow import Settings, label

# By format, the entries that are not loaded as they stand. They belonged to an earlier recipe, or are worked out again
# from the stored predictions.
EARLIER_RECIPE = {"caution", "elr_weight", "balance", "withheld", "weights", "bias", "doubted"}
NOT_KEPT = {
    1: {"readings", "checked", "_strays", "likelihoods", "pull", "pulls", "alarm", "when_learned", "_sums"},
    2: EARLIER_RECIPE,
    3: EARLIER_RECIPE | {"table", "shares", "calibration"},
}
RELEASED = [getattr(ln, path.stem) for path in sorted((STORED / "1").glob("*.ckpt"))]
RUN = ["run", "clusters.npz", "--out", "run", "--epochs", "4"]


def leaves(saved, path=()):
    if isinstance(saved, dict | list | tuple):
        for key, value in saved.items() if isinstance(saved, dict) else enumerate(saved):
            yield from leaves(value, (*path, key))
    elif saved is not None and path != ("format_version",):
        yield path, saved


def lost_in_loading(method, checkpoint):
    """The paths of the stored tensors and numbers that the method does not hold once it has loaded them."""
    is_module = isinstance(method, ln.NoisyClassifier)
    stored = checkpoint["lightning_noisy"] if is_module else checkpoint["callbacks"][method.state_key]
    load_method(method, stored)
    # Later formats have moved some entries, so each is looked for everywhere.
    held = {id(value): value for _, value in leaves(save_method(method))}
    excused = NOT_KEPT.get(stored["format_version"], set())
    return [path for path, value in leaves(stored) if id(value) not in held and not excused & set(path)]


@pytest.mark.parametrize("path", CHECKPOINTS, ids=name_of)
def test_a_stored_checkpoint_opens_whole(path):
    case = CASES[path.stem]
    fit = case.build()
    checkpoint = torch.load(path, weights_only=True)
    assert checkpoint["state_dict"].keys() == fit.module.state_dict().keys()
    assert not lost_in_loading(fit.method, checkpoint)
    if case.audited:
        assert not lost_in_loading(ln.LabelAuditCallback(), checkpoint)


@pytest.mark.parametrize("method", RELEASED, ids=lambda method: method.__name__)
def test_a_checkpoint_of_the_first_release_opens_whole_and_trains_on(method):
    path = STORED / "1" / f"{method.__name__}.ckpt"
    fit, stopped = (subject_of(method, hidden=4).build(Problem(size=32, num_classes=3)) for _ in range(2))
    checkpoint = torch.load(path, weights_only=True)
    assert not lost_in_loading(fit.method, checkpoint)
    fit.run([_SeedEachEpoch()], resume=path)
    stopped.module.load_state_dict(checkpoint["state_dict"])
    assert fit.trainer.global_step == checkpoint["global_step"] + 4
    assert fit.weights.isfinite().all()
    # Four steps on 32 rows show no gain. test_pinned.py requires one of the same methods' larger checkpoints.
    assert not torch.equal(fit.weights, stopped.weights)
    if fit.method is fit.module:
        loaded = method.load_from_checkpoint(path, model=MLP(FEATURES, fit.problem.num_classes, 4), weights_only=True)
        assert torch.equal(loaded.model.head.weight, stopped.module.model.head.weight)


def test_a_stored_run_folder_labels_new_data_and_is_recognised_as_finished(tmp_path):
    shutil.copytree(STORED / "1" / "folder", tmp_path, dirs_exist_ok=True)
    main(["label", "run", "clusters.npz", "--out", "again.csv"])
    names = [
        [line.split(",")[:3] for line in Path(name).read_text().splitlines()] for name in ("again.csv", "labels.csv")
    ]
    assert names[0] == names[1]
    before = Path("run/issues.csv").read_bytes()
    main(RUN)
    assert Path("run/issues.csv").read_bytes() == before


def test_stored_runs_on_sentences_and_masks_label_new_data_and_know_their_own(tmp_path):
    shutil.copytree(STORED / "model-2" / "position_runs", tmp_path, dirs_exist_ok=True)
    assert label("tagger", "words.conll").read_text() == Path("labels.conll").read_text()
    drawn = label("unet", "pictures/images/00.png") / "00.png"
    assert Image.open(drawn).tobytes() == Image.open("labels.png").tobytes()
    for data, out in (("words.conll", "tagger"), ("pictures", "unet")):
        Job(Settings(data, out), print)
