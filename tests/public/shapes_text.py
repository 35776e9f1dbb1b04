"""Stand-ins for text classifiers. A vector becomes a sentence that names its largest positive coordinates."""

from collections import OrderedDict

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import RandomSampler, default_collate
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC

from .common import (
    CLASSES,
    HIDDEN,
    RATE,
    TAGS,
    WIDTH,
    Adam,
    Loaders,
    Rows,
    StandIn,
    draw,
    hit_rate,
    loader,
    loaders,
    scorer,
    shape,
    trunk,
)

PAD, START, VOCABULARY = 0, 1, WIDTH + 2
TOPICS = ["arts", "law", "sport", "travel"]


def sentences(x, most=8):
    values, places = x.flatten(1).topk(most)
    rows = zip(values.tolist(), places.tolist(), strict=True)
    return [" ".join(f"w{place}" for value, place in zip(*row, strict=True) if value > 0) for row in rows]


def tokenize(texts):
    rows = [[START, *(int(word[1:]) + 2 for word in text.split())] for text in texts]
    longest = max(map(len, rows))
    ids = torch.tensor([row + [PAD] * (longest - len(row)) for row in rows])
    return {"input_ids": ids, "attention_mask": (ids != PAD).long()}


def bert(labels):
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = BertConfig(
        vocab_size=VOCABULARY, num_labels=labels, initializer_range=0.2, attention_probs_dropout_prob=0.0, **sizes
    )
    return BertForSequenceClassification(config)


class BagOfWords(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, HIDDEN)

    def forward(self, input_ids, attention_mask):
        mask = attention_mask[..., None]
        return (self.words(input_ids) * mask).sum(1) / mask.sum(1)


class TupleTagger(nn.Module):
    """Returns its logits first in a tuple, as a Hugging Face model given no labels is indexed."""

    def __init__(self):
        super().__init__()
        self.encoder = BagOfWords()
        self.classifier = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, TAGS))

    def forward(self, input_ids, attention_mask):
        return (self.classifier(self.encoder(input_ids, attention_mask)),)


class Comments(Rows):
    def __init__(self, split):
        self.x, self.y = sentences(split.x, WIDTH), split.y.int()

    def __getitem__(self, index):
        return self.x[index], {"multi_target": self.y[index], "text_id": f"comment-{index}"}


class Toxicity(Adam):
    def __init__(self):
        super().__init__()
        self.model = TupleTagger()

    def forward(self, texts):
        return self.model(**{key: value.to(self.device) for key, value in tokenize(texts).items()})[0]

    def masked_loss(self, logits, meta):
        tags = meta["multi_target"]
        known = tags != -1
        entries = F.binary_cross_entropy_with_logits(logits, tags.float(), reduction="none") / TAGS * known
        used = known.any(0)
        return (entries[:, used].sum(0) / known[:, used].sum(0)).sum()

    def training_step(self, batch, batch_idx):
        texts, meta = batch
        loss = self.masked_loss(self.forward(texts), meta)
        self.log("train_loss", loss)
        return {"loss": loss}

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.masked_loss(self.forward(batch[0]), batch[1]), batch_size=len(batch[0]))


@shape
def detoxify(noise):
    train, val, test = draw(noise, tags=True)
    val.y[::10] = -1  # The original's unscored comments are in its validation data.
    module = Toxicity()
    fit = loaders(Comments(train), Comments(val), drop_last=True)
    return StandIn(module, fit, train.wrong, scorer(module, test, lambda x: module(sentences(x, WIDTH))))


def records(split):
    return [{"text": t, "label": TOPICS[y]} for t, y in zip(sentences(split.x), split.y.tolist(), strict=True)]


class Reviews(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = BagOfWords().requires_grad_(False)
        self.head = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, CLASSES))
        self._criterion = nn.CrossEntropyLoss()

    def collate(self, rows):
        encoded = tokenize([row["text"] for row in rows])
        inputs = {"tokens": encoded["input_ids"], "lengths": encoded["attention_mask"].sum(1)}
        return inputs, {"labels": torch.tensor([TOPICS.index(row["label"]) for row in rows])}

    def forward(self, tokens, lengths):
        mask = torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]
        return {"logits": self.head(self.encoder(tokens, mask))}

    def loss(self, out, targets):
        return self._criterion(out["logits"], targets["labels"])

    def training_step(self, batch, batch_nb, *args, **kwargs):
        inputs, targets = batch
        loss = self.loss(self.forward(**inputs), targets)
        return OrderedDict(loss=loss, progress_bar={"train_loss": loss}, log={"train_loss": loss})

    def validation_step(self, batch, batch_nb, *args, **kwargs):
        return OrderedDict(val_loss=self.loss(self.forward(**batch[0]), batch[1]))

    def on_train_epoch_end(self):
        self.encoder.requires_grad_(True)

    def configure_optimizers(self):
        groups = [{"params": self.head.parameters()}, {"params": self.encoder.parameters(), "lr": RATE / 3}]
        return [torch.optim.Adam(groups, lr=RATE)], []


@shape
def lightning_text(noise):
    train, val, test = draw(noise)
    module, rows = Reviews(), records(train)
    data = Loaders(rows, records(val), sampler=RandomSampler(rows), collate_fn=module.collate)
    accuracy = scorer(module, test, lambda _: module(**module.collate(records(test))[0])["logits"])
    return StandIn(module, {"datamodule": data}, train.wrong, accuracy)


class Columns:
    """Like a Hugging Face dataset in torch format: no subclass of `Dataset`, indexed by row or by column name."""

    def __init__(self, **columns):
        self.columns = columns

    def __len__(self):
        return len(self.columns["input_ids"])

    def __getitem__(self, key):
        return self.columns[key] if isinstance(key, str) else {name: c[key] for name, c in self.columns.items()}


class Unpacked(Adam):
    def __init__(self):
        super().__init__()
        self.model = bert(CLASSES)

    def training_step(self, batch, batch_idx):
        loss = self.model(**batch)[0]
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        loss, scores = self.model(**batch)[:2]
        self.log_dict({"val_loss": loss, "val_acc": hit_rate(scores, batch["labels"])})


@shape
def lightning_transformers(noise):
    def columns(split):
        encoded = tokenize(sentences(split.x))
        return Columns(**encoded, token_type_ids=torch.zeros_like(encoded["input_ids"]), labels=split.y)

    train, val, test = draw(noise)
    module = Unpacked()
    accuracy = scorer(module, test, lambda x: module.model(**tokenize(sentences(x))).logits)
    return StandIn(module, {"datamodule": Loaders(columns(train), columns(val))}, train.wrong, accuracy)


class Acceptability(Adam):
    def __init__(self):
        super().__init__()
        self.bert = bert(2)
        self.score = BinaryAccuracy()

    def forward(self, input_ids, attention_mask, labels=None):
        return self.bert(input_ids=input_ids, attention_mask=attention_mask, labels=labels)

    def training_step(self, batch, batch_idx):
        out = self.forward(batch["input_ids"], batch["attention_mask"], labels=batch["label"])
        self.log_dict({"loss": out.loss, "acc": self.score(out.logits.argmax(1), batch["label"])}, on_epoch=True)
        return out.loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.forward(batch["input_ids"], batch["attention_mask"], labels=batch["label"]).loss)


@shape
def mlops_basics(noise):
    train, val, test = draw(noise, classes=2)
    module = Acceptability()
    data = Loaders(*(Columns(label=split.y, **tokenize(sentences(split.x))) for split in (train, val)))
    accuracy = scorer(module, test, lambda x: module(**tokenize(sentences(x))).logits)
    return StandIn(module, {"datamodule": data}, train.wrong, accuracy)


DETAILS = ["mocking", "threatening"]


class Memes(Rows):
    def __init__(self, split):
        super().__init__(split)
        self.texts = sentences(split.x)
        self.details = (split.x.flatten(1)[:, [1, 3]] > 1.25).long().tolist()

    def __getitem__(self, index):
        item = {"image": self.x[index], "text": self.texts[index], "label": int(self.y[index]), "id": 7000 + index}
        return item | dict(zip(DETAILS, self.details[index], strict=True))


def collate_memes(items):
    joined = default_collate(items)
    batch = {"pixel_values": (joined["image"],), **tokenize(joined["text"]), "labels": joined["label"]}
    return batch | {"idx_memes": joined["id"]} | {name: joined[name] for name in DETAILS}


class Fusion(Adam):
    def __init__(self):
        super().__init__()
        self.eye, self.reader = trunk().requires_grad_(False), BagOfWords().requires_grad_(False)
        self.eye_map, self.reader_map = nn.Linear(HIDDEN, 16), nn.Linear(HIDDEN, 16)
        self.joint = nn.Sequential(nn.Dropout(0.1), nn.Linear(32, 32), nn.ReLU())
        self.output, self.mocking, self.threatening = (nn.Linear(32, 1) for _ in range(3))
        self.criterion = nn.BCEWithLogitsLoss()
        self.score, self.area = BinaryAccuracy(), BinaryAUROC()

    def fuse(self, batch):
        seen = self.eye_map(self.eye(batch["pixel_values"][0]))
        read = self.reader_map(self.reader(batch["input_ids"], batch["attention_mask"]))
        return self.joint(torch.cat([F.normalize(seen), F.normalize(read)], 1))

    def forward(self, batch):
        return (self.output(self.fuse(batch)) > 0).long()

    def training_step(self, batch, batch_idx):
        features, labels = self.fuse(batch), batch["labels"]
        logit = self.output(features).squeeze(1)
        chance = logit.sigmoid()
        main = self.criterion(logit, labels.float())
        self.log_dict(
            {"main": main, "acc": self.score((chance >= 0.5).long(), labels), "auc": self.area(chance, labels)}
        )
        sides = [self.criterion(getattr(self, name)(features).squeeze(1), batch[name].float()) for name in DETAILS]
        return main + 0.5 * sum(sides) / len(sides)

    def on_train_epoch_end(self):
        self.score.reset()
        self.area.reset()

    def validation_step(self, batch, batch_idx):
        loss = self.criterion(self.output(self.fuse(batch)).squeeze(1), batch["labels"].float())
        self.log("val_loss", loss, batch_size=len(batch["labels"]))


@shape
def hateclipper(noise):
    train, val, test = draw(noise, classes=2, size=(2, 4, 4))
    module = Fusion()
    fit = {
        "train_dataloaders": loader(Memes(train), collate_fn=collate_memes),
        "val_dataloaders": loader(Memes(val), collate_fn=collate_memes, shuffle=False),
    }
    accuracy = scorer(module, test, lambda _: module(collate_memes(list(Memes(test)))))
    return StandIn(module, fit, train.wrong, accuracy)
