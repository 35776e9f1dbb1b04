import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer
from PIL import Image

from lightning_noisy import FineTuningModule
from lightning_noisy.app.cli import main
from lightning_noisy.app.models import _encoders, _features
from lightning_noisy.app.models._pretrained import Encoder, Preparation
from lightning_noisy.data import FileDataModule, TrustCorrections, read_inputs
from lightning_noisy.networks import PretrainedNetwork
from lightning_noisy.workflow import Settings, label, load, run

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
    some = FileDataModule("texts.csv", encoder="bert", limit=10).source.train.inputs
    monkeypatch.setenv("LIGHTNING_NOISY_CACHE", "other")
    whole = FileDataModule("texts.csv", encoder="bert").source.train.inputs
    assert torch.allclose(some, whole[:10], atol=1e-5)
    monkeypatch.delattr(_encoders, "Encoder")
    pd.read_csv("texts.csv")[::-1].to_csv("reversed.csv", index=False)
    assert torch.equal(FileDataModule("reversed.csv", encoder="bert").source.train.inputs, whole.flip(0))


def test_a_damaged_cache_only_warns():
    first = FileDataModule("texts.csv", encoder="bert").source.train.inputs
    next(Path("cache").iterdir()).write_text("not a database" * 100)
    with pytest.warns(UserWarning, match="not cached"):
        assert torch.equal(FileDataModule("texts.csv", encoder="bert").source.train.inputs, first)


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


def test_a_channels_last_model_gives_its_channels_and_a_stored_one_its_old_features():
    timm, transformers = pytest.importorskip("timm"), pytest.importorskip("transformers")
    name, sizes = "swin_tiny_patch4_window7_224", {"img_size": 16, "embed_dim": 6, "depths": [1], "num_heads": [1]}
    described = timm.get_pretrained_cfg(name).to_dict() | {"input_size": [3, 16, 16]}
    config = transformers.TimmWrapperConfig(architecture=name, pretrained_cfg=described, model_args=sizes)
    (model := transformers.TimmWrapperModel(config).eval()).save_pretrained("swin")
    data = FileDataModule("pictures", encoder="swin")
    encoder = data.preprocessing["features"]["pictures"]["encoder"]
    pixels = Preparation(encoder)([Image.open(Path("pictures", data.source.ids[0]))])
    wanted = model.timm_model.forward_head(model.timm_model.forward_features(pixels), pre_logits=True)
    torch.testing.assert_close(data.source.train.inputs[:1], wanted.detach())
    del encoder["finds_channels"]
    assert Encoder(encoder)(pixels).shape == (1, 4)


def test_a_name_on_the_hub_is_pinned_to_its_commit(monkeypatch):
    """The hub's cache, as it looks after the model's main branch has moved."""
    hub = pytest.importorskip("huggingface_hub")
    home, old, new = Path("hub/models--timm--resnet18.a1_in1k").absolute(), "a" * 40, "b" * 40
    for commit in (old, new):
        shutil.copytree("bert", home / "snapshots" / commit)
    (home / "refs").mkdir()
    (home / "refs/main").write_text(old)
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(home.parent))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    settings = Settings("texts.csv", "out", encoder="resnet18", method="ce", epochs=1)
    run(settings)
    assert f"encoder: timm/resnet18.a1_in1k@{old}" in Path("out/config.yaml").read_text()
    saved = torch.load("out/model.ckpt", weights_only=True)["preprocessing"]["features"]["text"]["encoder"]
    assert (saved["name"], saved["revision"]) == ("timm/resnet18.a1_in1k", old)
    (home / "refs/main").write_text(new)
    with pytest.raises(ValueError, match=f"revision was {old}"):
        run(settings)
    run(replace(settings, encoder=f"resnet18@{old}"))


def test_a_pretrained_network_has_the_cached_features_whatever_the_padding():
    texts, network = pd.read_csv("texts.csv")["text"].tolist()[::-1], PretrainedNetwork("bert", 2).eval()
    cached, (tokens, labels) = (
        FileDataModule("texts.csv", encoder="bert").source.train.inputs,
        network.collate([(text, 1) for text in texts]),
    )
    assert (tokens[-1].tolist()[:6], labels.tolist()) == ([2, 8, 5, 5, 3, -1], [1] * 40)
    torch.testing.assert_close(network.body(tokens), cached.flip(0), atol=1e-5, rtol=0)
    unused = [name for name, own in network.named_parameters() if not own.requires_grad]
    assert unused == ["body.model.pooler.dense.weight", "body.model.pooler.dense.bias"]
    with pytest.raises(TypeError, match="list of strings"):
        network.prepare("one text")


def order_decides():
    """Frozen, the mean over the words hardly shows their order. Fine-tuning can learn it."""
    words = [np.random.default_rng(row).choice(WORDS, 5) for row in range(300)]
    table = pd.DataFrame({"text": map(" ".join, words), "label": [WORDS.index(own[0]) % 2 for own in words]})
    return table.assign(split=["test"] * 60 + ["val"] * 60 + ["train"] * 180)


def test_fine_tuning_is_kept_where_it_validates_better_and_the_manual_exports_it():
    (table := order_decides()).to_csv("reviews.csv", index=False)
    result = run(settings := Settings("reviews.csv", "runs/tuned", fine_tune="bert", epochs=12, lr=0.01))
    metrics = result.metrics
    assert (metrics["kept_fine_tuned"], metrics["test_accuracy"]) == (1, metrics["fine_tuned_test_accuracy"])
    assert metrics["test_accuracy"] > 0.95 > 0.85 > metrics["frozen_test_accuracy"]
    assert "early_stopping_test_accuracy" in metrics
    assert "the fine-tuned encoder" in result.summary
    predicted = pd.read_csv(label("runs/tuned", "reviews.csv"))["predicted_label"]
    assert (predicted == table["label"])[:60].mean() == metrics["test_accuracy"]
    assert run(settings).metrics == metrics
    with pytest.raises(ValueError, match="--epochs was 12, now 3"):
        run(Settings("reviews.csv", "runs/tuned", fine_tune="bert", lr=0.01))
    with pytest.raises(ValueError, match="--fine-tune was bert, now None"):
        run(Settings("reviews.csv", "runs/tuned", encoder="bert"))

    follow_the_manual("reviews.csv", predicted)


def follow_the_manual(new, predicted, skip=0):
    shutil.copy(new, "new_reviews.csv")
    page = (Path(__file__).parents[1] / "docs/pretrained.md").read_text(encoding="utf-8")
    scope = {}
    for block in re.findall(
        r"```python\n(.*?)```", page.replace("sentence-transformers/all-MiniLM-L6-v2", "bert"), re.S
    )[skip:]:
        exec(block, scope)
    assert scope["names"] == list(map(str, predicted))
    assert Path("exported/encoder/model.safetensors").exists()


def test_a_frozen_encoder_is_exported_with_its_model():
    run(Settings("texts.csv", "runs/tuned", encoder="bert", epochs=3, baseline=False))
    follow_the_manual("texts.csv", pd.read_csv(label("runs/tuned", "texts.csv"))["predicted_label"], skip=1)


def test_the_frozen_stage_is_kept_unless_fine_tuning_does_better():
    options = {"image_size": 16, "epochs": 1, "baseline": False}
    result = run(Settings("pictures", "out", fine_tune="vit", **options))
    assert (result.metrics["kept_fine_tuned"], result.metrics["frozen_validation_accuracy"]) == (0, 1)
    assert "the frozen encoder" in result.summary
    assert "BlendedMLP" in Path("out/config.yaml").read_text()
    assert pd.read_csv(label("out", "pictures"))["predicted_label"].tolist() == ["blue"] * 20 + ["red"] * 20


def test_fine_tuning_learns_from_each_annotator_and_from_checked_labels():
    table = pd.read_csv("texts.csv").rename(columns={"label": "annotator_1"})
    table = table.assign(annotator_2=table["annotator_1"], annotator_3="red", checked=["blue"] + [""] * 39)
    data = FileDataModule(
        table, encoder="bert", fine_tune=True, answers=["auto"], reviewed="checked", keep_given_labels=True
    )
    module = FineTuningModule(PretrainedNetwork("bert", 2), 2)
    Trainer(max_epochs=1, logger=False, enable_checkpointing=False, callbacks=[TrustCorrections()]).fit(module, data)
    classes, probs, share, weights = module.posterior._known
    wanted = torch.tensor([data.class_names.index(name) for name in ["blue", *table["annotator_1"][1:]]])[
        data.split.fitted
    ]
    assert torch.equal(classes.gather(1, probs.argmax(1, keepdim=True))[:, 0], wanted)
    assert (share.min(), weights[0] > 2, weights[1:].max()) == (1, True, 1)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"label": ["a;b", "a", "b", "b;c"] * 10}, {}, "several labels in a cell. Use --encoder"),
        ({}, {"positive": "red"}, "--positive. Use --encoder"),
        (
            {"size": np.sin(np.arange(40))},
            {"inputs": ["text", "size"]},
            "reads texts alone, and the inputs include size",
        ),
    ],
)
def test_what_fine_tuning_cannot_take_is_refused_before_anything_is_encoded(change, options, message):
    with pytest.raises(ValueError, match=message):
        run(Settings(pd.read_csv("texts.csv").assign(**change), "out", fine_tune="bert", **options))
    assert not Path("cache").exists()


def noise_picture(width=50, height=37):
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))


def rewrite_weights(folder, change):
    from safetensors.torch import load_file, save_file

    file = f"{folder}/model.safetensors"
    weights = {key: value.clone() for key, value in load_file(file).items()}
    save_file(change(weights), file, {"format": "pt"})


@pytest.mark.parametrize(
    "change",
    [
        lambda weights: {f"backbone.{key}": value for key, value in weights.items()},
        lambda weights: {key: value for key, value in weights.items() if not key.endswith("output.dense.bias")},
    ],
)
@pytest.mark.parametrize(("data", "name"), [("texts.csv", "bert"), ("pictures", "vit")])
def test_weights_that_did_not_load_are_refused(data, name, change):
    rewrite_weights(name, change)
    for build in (lambda: PretrainedNetwork(name, 2), lambda: FileDataModule(data, encoder=name).source):
        with pytest.raises(ValueError, match="which would be random"):
            build()


def test_missing_statistics_are_refused_and_an_unused_part_may_be_missing():
    import transformers

    rewrite_weights("bert", lambda weights: {key: value for key, value in weights.items() if "pooler" not in key})
    assert all(weight.isfinite().all() for weight in PretrainedNetwork("bert", 2).parameters())
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    transformers.ResNetModel(config).save_pretrained("vit")
    rewrite_weights("vit", lambda weights: {key: value for key, value in weights.items() if "running_var" not in key})
    with pytest.raises(ValueError, match="running_var, which would be random"):
        PretrainedNetwork("vit", 2)


def test_a_model_saved_without_its_tokenizer_is_refused():
    Path("bert/vocab.txt").unlink()
    with pytest.raises(ValueError, match=r"has no vocabulary|Cannot load"):
        PretrainedNetwork("bert", 2)


SQUARE, CROP = {"height": 8, "width": 8}, {"size": {"shortest_edge": 12}, "crop_size": {"height": 8, "width": 8}}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ViT", {"size": SQUARE, "do_normalize": False}),
        ("ViT", {"size": SQUARE, "do_rescale": False, "resample": 0}),
        ("MobileViT", CROP),
        ("Bit", CROP),
        ("ConvNext", {"size": {"shortest_edge": 8}, "crop_pct": 0.8}),
        ("EfficientNet", {"size": SQUARE, "image_std": [0.48, 0.47, 0.47], "include_top": True}),
    ],
)
def test_pictures_are_what_the_models_own_processor_makes(kind, options):
    import transformers

    (processor := getattr(transformers, f"{kind}ImageProcessor")(**options)).save_pretrained("vit")
    (picture := noise_picture()).save("pictures/blue/1.png")
    wanted, network = processor(picture, return_tensors="pt")["pixel_values"], PretrainedNetwork("vit", 2)
    torch.testing.assert_close(network.prepare([picture]), wanted.float(), atol=1e-3, rtol=1e-4)
    whole, frozen = (FileDataModule("pictures", encoder="vit", fine_tune=flag) for flag in (True, False))
    torch.testing.assert_close(read_inputs("pictures/blue/1.png", whole.preprocessing), network.prepare([picture]))
    features = frozen.source.train.inputs[frozen.source.ids.index("blue/1.png")]
    torch.testing.assert_close(features, network.eval().body(wanted.float())[0], atol=1e-3, rtol=0)
    odd = [noise_picture(1, 1), noise_picture(5000, 3)]
    assert PretrainedNetwork("vit", 2, image_size=16).prepare(odd).shape == (2, 3, 16, 16)


def test_a_processor_that_makes_no_squares_is_refused():
    pytest.importorskip("transformers").ViTImageProcessor(size={"height": 8, "width": 12}).save_pretrained("vit")
    with pytest.raises(ValueError, match="does not make RGB pictures of 8 by 8"):
        PretrainedNetwork("vit", 2)


def test_a_masked_autoencoder_sees_every_patch():
    import transformers

    transformers.ViTMAEModel(transformers.ViTMAEConfig(image_size=8, patch_size=2, **SIZES)).save_pretrained("vit")
    network = PretrainedNetwork("vit", 2).eval()
    shutil.rmtree("vit")
    pixels = network.prepare([noise_picture()])
    torch.testing.assert_close(network.body(pixels), network.body(pixels))


def test_a_model_that_was_trained_on_stretched_pictures_goes_on_with_them(monkeypatch):
    described, describe = [], _features.describe_encoder
    monkeypatch.setattr(_features, "describe_encoder", lambda *given: described.append(given[0]) or describe(*given))
    pytest.importorskip("transformers").MobileViTImageProcessor(**CROP).save_pretrained("vit")
    settings = Settings("pictures", "out", encoder="vit#stretched", epochs=2, method="ce")
    run(settings)
    before = label("out", "pictures").read_text()
    # The record as it was written before processors were run.
    record = json.loads(Path("out/run.json").read_text())
    del record["settings"]["processor"]
    record["settings"]["encoder"] = "vit"
    Path("out/run.json").write_text(json.dumps(record))
    config = Path("out/config.yaml")
    config.write_text(config.read_text().replace("#stretched", ""))
    main(["validate", "--config", "out/config.yaml", "--ckpt_path", "out/model.ckpt", "--trainer.logger=false"])
    assert described[-1].endswith("vit#stretched")
    for _ in range(2):
        run(replace(settings, encoder="vit"))
        assert label("out", "pictures").read_text() == before
    picture = noise_picture()
    stretched = torch.tensor(np.array(picture.resize((8, 8), Image.Resampling.BILINEAR))).permute(2, 0, 1)[None] / 255
    earlier, network = PretrainedNetwork("vit#stretched", 2), PretrainedNetwork("vit", 2)
    wanted = earlier.prepare([picture])
    mean, std = (torch.tensor(earlier.prepare.encoder[key])[:, None, None] for key in ("mean", "std"))
    torch.testing.assert_close(wanted, (stretched - mean) / std)
    assert torch.equal(load("out").network.prepare([picture]), wanted)
    network.load_state_dict(network.state_dict())
    assert not torch.equal(network.prepare([picture]), wanted)
    with pytest.warns(UserWarning, match="trained on stretched pictures"):
        network.load_state_dict(earlier.state_dict())
    assert torch.equal(network.collate([(picture, 0)])[0], wanted)


def test_damaged_features_in_the_cache_are_encoded_again():
    first = FileDataModule("texts.csv", encoder="bert").source.train.inputs
    content = (file := next(Path("cache").iterdir())).read_bytes()
    values = first[3].numpy().tobytes()[8:40]
    assert values in content
    file.write_bytes(content.replace(values, bytes(32)))
    torch.testing.assert_close(FileDataModule("texts.csv", encoder="bert").source.train.inputs, first)
