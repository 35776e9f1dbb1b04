from pathlib import Path

import pandas as pd
import pytest
import torch
from PIL import Image

from lightning_noisy.cli import main
from lightning_noisy.data import FileDataModule, _encoders

pytestmark = pytest.mark.slow
WORDS = ["red", "blue", "very", "old"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


@pytest.fixture(autouse=True)
def tiny_models(quiet_seeded_and_elsewhere, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setenv("LIGHTNING_NOISY_CACHE", "cache")
    transformers.BertModel(transformers.BertConfig(vocab_size=9, **SIZES)).save_pretrained("bert")
    Path("bert/vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]))
    transformers.ViTModel(transformers.ViTConfig(image_size=8, patch_size=4, **SIZES)).save_pretrained("vit")
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained("vit")
    texts = [f"{'very ' * (i // 2)}old {WORDS[i % 2]} {WORDS[i % 2]}" for i in range(40)]
    pd.DataFrame({"text": texts, "label": WORDS[:2] * 20}).to_csv("texts.csv", index=False)
    for i in range(40):
        Path("pictures", WORDS[i % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (12, 9), (200 - i, 0, 0) if i % 2 == 0 else (0, 0, 200 - i)).save(
            f"pictures/{WORDS[i % 2]}/{i}.png"
        )


@pytest.mark.parametrize(("data", "encoder"), [("texts.csv", ["bert"]), ("pictures", ["vit", "--image-size", "12"])])
def test_an_encoder_serves_training_and_labelling(data, encoder, capsys, monkeypatch):
    main(["run", data, "--out", "out", "--encoder", *encoder, "--epochs", "8", "--method", "ce", "--batch-size", "8"])
    assert "Encoding with" in capsys.readouterr().err
    monkeypatch.setenv("LIGHTNING_NOISY_CACHE", "empty")
    main(["label", "out", data])
    expected = WORDS[:2] * 20 if data == "texts.csv" else ["blue"] * 20 + ["red"] * 20
    assert pd.read_csv("out/predictions.csv")["predicted_label"].tolist() == expected


def test_features_are_cached_by_content_and_ignore_padding(monkeypatch):
    some = FileDataModule("texts.csv", encoder="bert", limit=10)._source.train.inputs
    monkeypatch.setenv("LIGHTNING_NOISY_CACHE", "other")
    whole = FileDataModule("texts.csv", encoder="bert")._source.train.inputs
    assert torch.allclose(some, whole[:10], atol=1e-5)
    monkeypatch.delattr(_encoders, "Encoder")
    pd.read_csv("texts.csv")[::-1].to_csv("reversed.csv", index=False)
    assert torch.equal(FileDataModule("reversed.csv", encoder="bert")._source.train.inputs, whole.flip(0))


def test_a_damaged_cache_only_warns():
    first = FileDataModule("texts.csv", encoder="bert")._source.train.inputs
    next(Path("cache").iterdir()).write_text("not a database" * 100)
    with pytest.warns(UserWarning, match="not cached"):
        assert torch.equal(FileDataModule("texts.csv", encoder="bert")._source.train.inputs, first)


@pytest.mark.parametrize(
    ("data", "encoder", "message"),
    [
        ("texts.csv", "vit", "cannot read text"),
        ("pictures", "bert", "cannot read pictures"),
        ("texts.csv", "pictures", "Cannot load"),
    ],
)
def test_the_wrong_encoder_is_refused(data, encoder, message):
    with pytest.raises(ValueError, match=message):
        FileDataModule(data, encoder=encoder).train_dataloader()
