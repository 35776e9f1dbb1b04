"""``run`` and ``label`` on tagged sentences and on masks."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from test_position_files import HEADER, TAGS, WORDS, conll, json_lines, truth, with_palette, write_masks

from lightning_noisy.app.cli import main
from lightning_noisy.app.models import _words
from lightning_noisy.app.run import Job
from lightning_noisy.app.run._callbacks import SeedEachEpoch
from lightning_noisy.app.run._position_kinds import OFFERED
from lightning_noisy.data import PositionDataModule
from lightning_noisy.workflow import Settings, label, run

QUICK = Settings("a.conll", "out", epochs=2, batch_size=6, lr=0.02, baseline=False)


@pytest.fixture(autouse=True)
def sentences(quiet_seeded_and_elsewhere):
    Path("a.conll").write_text(conll())


def weights(path):
    return torch.cat([own.flatten() for own in torch.load(path, weights_only=True)["state_dict"].values()])


def test_sentences_from_the_file_to_new_tags():
    def record(i):
        return {"tokens": WORDS[i], "tags": TAGS[i], "gold": TAGS[i], "split": "train" if i else "test"}

    Path("a.jsonl").write_text(json_lines(record))
    result = run(replace(QUICK, data="a.jsonl", true_label="gold", epochs=8, baseline=True))
    assert [result.metrics[f"{own}test_entity_f1"] for own in ("", "baseline_")] == [1, 1]
    assert {"early_stopping_test_entity_f1", "validation_entity_f1", "true_noise_rate"} < set(result.metrics)
    assert result.audit.seen.all()
    assert sorted(pd.read_csv("out/issues.csv")["index"]) == list(range(1, 12))
    assert "Paris" in Path("out/report.html").read_text(encoding="utf-8")
    assert [json.loads(line)["predicted_tags"] for line in label("out", "a.jsonl").open()] == TAGS
    Path("new.txt").write_text("Rome Oslo #tag\nAda King saw Paris.\n")
    for _ in range(2):
        assert label("out", "new.txt").read_text().splitlines()[1:3] == ["Rome\tB-LOC", "Oslo\tB-LOC"]
    for target in ("a.conll", "a.jsonl"):
        with pytest.raises(ValueError, match="not a file of predictions"):
            label("out", "new.txt", target)


def test_pictures_from_the_folder_to_new_masks():
    write_masks(with_palette)
    write_masks(truth, None, "{}.png", "checked", 3)
    result = run(replace(QUICK, data="set", verified=Path("checked"), image_size=16, epochs=4, background="0"))
    assert result.metrics["verified"] == 3
    assert "validation_mean_iou" in result.metrics
    for words in ("Estimated wrong pixels:", "Pictures to re-check:", "3 pictures checked at random"):
        assert words in " ".join(result.summary.split())
    for _ in range(2):
        mask = Image.open(label("out", "set") / "images/00.png")
    assert (mask.size, mask.mode, mask.getpalette()[3:6]) == ((32, 24), "P", [0, 128, 0])
    with pytest.raises(ValueError, match="is not a prediction"):
        label("out", "set/images", "set/masks")
    Image.fromarray(np.uint8(mask) + 1).save("out/predictions/images/00.png")
    with pytest.raises(ValueError, match="has been edited"):
        label("out", "set")


def test_held_out_sentences_are_ranked_and_never_trained_on():
    (held,) = PositionDataModule("a.conll").split.held_out
    Path("b.conll").write_text(conll(tags=[["O"] * len(own) if i == held else own for i, own in enumerate(TAGS)]))
    for name in "ab":
        result = run(replace(QUICK, data=f"{name}.conll", out=name, method="ce"))
    assert torch.equal(weights("a/model.ckpt"), weights("b/model.ckpt"))
    assert result.audit.seen[held]


def test_a_run_resumes_and_its_configuration_runs(monkeypatch):
    whole = run(replace(QUICK, out="whole"))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        seed = SeedEachEpoch.on_train_epoch_start
        patch.setattr(SeedEachEpoch, "on_train_epoch_start", lambda *own: 1 / (1 - own[1].current_epoch) and seed(*own))
        run(QUICK)
    assert torch.equal(run(QUICK).audit.scores, whole.audit.scores)
    assert torch.equal(weights("out/model.ckpt"), weights("whole/model.ckpt"))
    with pytest.raises(ValueError, match="--missing-rate was None"):
        run(replace(QUICK, missing_rate=0.5))
    main(["fit", "--config", "out/config.yaml", "--trainer.logger", "false", "--trainer.enable_progress_bar", "false"])


@pytest.mark.parametrize("method", ["auto", "co-teaching"])
def test_corrections_are_used_and_handed_on(method):
    ids = PositionDataModule("a.conll").source.ids
    lines = [f"0,{ids[0]},B-LOC B-LOC O,change,B-LOC O O,spot check", f"2,{ids[2]},B-LOC B-LOC O,drop,,suspects"]
    Path("c.csv").write_text(HEADER + "\n".join(lines))
    result = run(replace(QUICK, corrections="c.csv", method=method))
    assert (result.metrics["corrected"], result.audit.num_verified) == (1, 1)
    assert [",".join(map(str, line)) for line in result.audit.decisions] == lines
    assert not (result.audit.flagged[0] or result.audit.seen[2])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["early-stopping", "jocor", "self-paced", "gce", "forward"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_other_methods_train(method):
    assert method in OFFERED
    assert run(replace(QUICK, method=method)).audit.seen.all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "dividemix"}, "cannot train on tagged sentences"),
        ({"positive": "O"}, "--positive does not apply"),
        ({"model": "cnn"}, "--model does not apply"),
        ({"method": "ce", "missing_rate": 0.3}, "is for --method auto"),
        ({"data": "digits", "background": "0"}, "--background is for tagged sentences or masks"),
    ],
)
def test_what_does_not_apply_is_refused_before_anything_is_written(options, message):
    with pytest.raises(ValueError, match=message):
        Job(replace(QUICK, **options), print)
    assert not Path("out").exists()


def test_the_released_defaults_stay_and_give_way_unless_they_are_given():
    plain = replace(Settings("a.conll", "out"), seed=1)
    assert (plain.epochs, plain.batch_size, plain.lr) == (40, 128, 1e-3)
    Path("many.conll").write_text(f"{conll()}\n\n" * 100)
    usual = Job(replace(plain, data="many.conll"), print).fit.settings
    assert (usual.epochs, usual.batch_size, usual.lr) == (12, 16, 2e-3)
    write_masks(with_palette)
    given = Job(Settings("set", "masks", epochs=40, batch_size=128, lr=1e-3), print).fit.settings
    assert (given.epochs, given.batch_size, given.lr) == (40, 128, 1e-3)


@pytest.mark.slow
def test_an_encoder_sees_every_word_of_a_long_sentence(monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setenv("LIGHTNING_NOISY_CACHE", "cache")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    transformers.BertModel(transformers.BertConfig(vocab_size=7, max_position_embeddings=16, **sizes)).save_pretrained(
        "bert"
    )
    Path("bert/vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "rome", "##s"]))
    run(replace(QUICK, encoder="bert"))
    label("out", "a.conll")
    record = Path("out/run.json")
    record.write_text(record.read_text().replace('"revision": "', '"revision": "other'))
    with pytest.raises(ValueError, match="the encoder's revision was other"):
        run(replace(QUICK, encoder="bert"))
    features, long = _words.fit_words([], "bert"), [["Romes", "\u200b", *["rome"] * 60]]
    (first,) = _words.word_inputs(long, features, None)
    assert first[:, :8].any(1).tolist() == [True, False, *[True] * 60]
    monkeypatch.delattr(_words, "Encoder")
    assert torch.equal(_words.word_inputs(long, features, None)[0], first)


@pytest.mark.slow
def test_two_devices():
    options = ["--out", "out", "--epochs", "2", "--batch-size", "6", "--accelerator", "cpu", "--devices", "2"]
    subprocess.run([sys.executable, "-m", "lightning_noisy", "run", "a.conll", *options], check=True, timeout=200)
    assert len(pd.read_csv("out/issues.csv")) == 12
