"""Stand-ins for audio, video and time-series classifiers."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, WeightedRandomSampler
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score

from .common import (
    CLASSES,
    EPOCHS,
    HIDDEN,
    TAGS,
    Adam,
    FloatRows,
    Loaders,
    Rows,
    StandIn,
    draw,
    hit_rate,
    loader,
    loaders,
    mlp,
    scorer,
    shape,
    trunk,
)


def major_share(alpha, size=()):
    share = torch.distributions.Beta(alpha, alpha).sample(size)
    return torch.maximum(share, 1 - share)


class Clips(Rows):
    def __init__(self, split, start=0, stop=None):
        self.x, self.y, self.start = split.x[start:stop], split.y[start:stop].float().numpy(), start

    def __getitem__(self, index):
        return self.x[index], f"clip{self.start + index}.mp3", self.y[index]


class Overlaid(Dataset):
    """Half of the reads blend a random second clip, and its tags, into the one asked for."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        wave, name, tags = self.dataset[index]
        if torch.rand(()) < 0.5:
            return wave, name, tags
        other_wave, _, other_tags = self.dataset[int(torch.randint(len(self), ()))]
        share = 0.5 + abs(torch.rand(3).median().item() - 0.5)  # The median of three uniforms is Beta(2, 2).
        return share * wave + (1 - share) * other_wave, name, share * tags + (1 - share) * other_tags


class WithEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = trunk(), nn.Linear(HIDDEN, TAGS)

    def forward(self, spectrogram):
        embedding = self.body(spectrogram)
        return self.head(embedding), embedding


class AudioTagger(Adam):
    def __init__(self):
        super().__init__()
        self.mel, self.net = nn.Unflatten(2, (4, 8)), WithEmbedding()

    def forward(self, spectrogram):
        return self.net(spectrogram)

    def training_step(self, batch, batch_idx):
        waves, _, tags = batch
        spectrogram = self.mel(waves)
        partner, share = torch.randperm(len(tags)), major_share(0.3, (len(tags), 1)).to(tags)
        logits, _ = self.forward(torch.lerp(spectrogram[partner], spectrogram, share[..., None, None]))
        blend = share * tags + (1 - share) * tags[partner]
        return {"loss": F.binary_cross_entropy_with_logits(logits, blend, reduction="none").mean()}

    def validation_step(self, batch, batch_idx):
        waves, _, tags = batch
        self.log(
            "val_loss", F.binary_cross_entropy_with_logits(self.net(self.mel(waves))[0], tags), batch_size=len(tags)
        )


@shape
def passt(noise):
    train, val, test = draw(noise, tags=True, size=(1, 32))
    module = AudioTagger()
    clips = Overlaid(ConcatDataset([Clips(train, 0, 100), Clips(train, 100)]))
    rarity = (train.y / train.y.sum(0)).sum(1) + 1e-3
    fit = loaders(clips, Clips(val), sampler=WeightedRandomSampler(rarity, 500, replacement=False))
    flags = {"num_sanity_val_steps": 0, "reload_dataloaders_every_n_epochs": 1}
    return StandIn(module, fit, train.wrong, scorer(module, test, lambda x: module(module.mel(x))[0]), flags)


class Sounds(Rows):
    def __init__(self, split):
        self.x, self.y = split.x, split.y.numpy()


class StreetSounds(Adam):
    def __init__(self):
        super().__init__()
        self.criterion = nn.CrossEntropyLoss()
        self.model = mlp(CLASSES, nn.BatchNorm1d(HIDDEN), nn.Linear(HIDDEN, HIDDEN))

    def forward(self, spectrogram):
        return self.model(spectrogram)

    def judge(self, batch, stage):
        spectrogram, source = batch
        scores = self.forward(spectrogram)
        loss = self.criterion(scores, source)
        self.log_dict({f"{stage}_loss": loss, f"{stage}_acc": hit_rate(scores, source.data)})
        return loss

    def training_step(self, batch, batch_idx):
        return self.judge(batch, "train")

    def validation_step(self, batch, batch_idx):
        return self.judge(batch, "val")


@shape
def urban_sound(noise):
    train, val, test = draw(noise, size=(1, 4, 8))
    module = StreetSounds()
    data = Loaders(Sounds(train), Sounds(val), shuffle=False)
    return StandIn(module, {"datamodule": data}, train.wrong, scorer(module, test, module))


class Presets(Adam):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(*mlp(TAGS, nn.Dropout(0.2)), nn.Sigmoid())
        self.loss_fn = nn.BCELoss()

    def forward(self, features):
        return self.model(features)

    def training_step(self, batch, batch_idx):
        features, tags = batch
        loss = self.loss_fn(self(features), tags)
        self.log("train_loss", loss)
        return loss


@shape
def eq_tags(noise):
    train, _, test = draw(noise, tags=True)
    module = Presets()
    fit = {"train_dataloaders": loader(FloatRows(train))}
    return StandIn(module, fit, train.wrong, scorer(module, test, lambda x: module(x) - 0.5))


class VideoStream(IterableDataset):
    def __init__(self, split):
        self.videos, self.labels = split.x, split.y.tolist()

    def __iter__(self):
        for index in torch.randperm(len(self.labels)).tolist():
            about = {"video_name": f"{index}.mp4", "video_index": index, "clip_index": 0, "aug_index": 0}
            yield {"video": self.videos[index], "label": self.labels[index], **about}


class FixedLength(Dataset):
    """Gives a stream a length. Whatever the index, an item is the stream's next."""

    def __init__(self, dataset):
        self.dataset, self.stream = dataset, iter(())

    def __len__(self):
        return len(self.dataset.labels)

    def __getitem__(self, index):
        item = next(self.stream, None)
        if item is None:
            self.stream = iter(self.dataset)
            item = next(self.stream)
        return item


class Actions(Adam):
    def __init__(self):
        super().__init__()
        self.model, self.key = mlp(), "video"
        self.score = MulticlassAccuracy(CLASSES)

    def forward(self, clips):
        return self.model(clips)

    def training_step(self, batch, batch_idx):
        scores = self.model(batch[self.key])
        loss = F.cross_entropy(scores, batch["label"])
        self.log("train_acc", self.score(scores.softmax(-1), batch["label"]), on_epoch=True, batch_size=len(scores))
        return loss

    def validation_step(self, batch, batch_idx):
        scores = self.model(batch[self.key])
        self.log("val_loss", F.cross_entropy(scores, batch["label"]), batch_size=len(scores))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)]


@shape
def pytorchvideo(noise):
    """`wrong` is in the order of `video_index`, since the dataset's own index means nothing."""
    train, val, test = draw(noise, size=(2, 4, 2, 2))
    module = Actions()
    data = Loaders(FixedLength(VideoStream(train)), FixedLength(VideoStream(val)), shuffle=False)
    return StandIn(module, {"datamodule": data}, train.wrong, scorer(module, test, module))


class SmoothedLoss(nn.Module):
    """Like timm's label smoothing, it calls none of torch's losses."""

    def forward(self, scores, labels):
        surprise = -F.log_softmax(scores, dim=-1)
        return (0.9 * surprise.gather(1, labels[:, None])[:, 0] + 0.1 * surprise.mean(1)).mean()


class InnerModule(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.drop, self.head = trunk(), nn.Dropout(0.15), nn.Linear(HIDDEN, CLASSES)

    def forward(self, series):
        return self.head(self.drop(self.body(series)))


class SeriesTrainer(Adam):
    def __init__(self):
        super().__init__()
        self.model, self.criterion, self.f1 = InnerModule(), SmoothedLoss(), MulticlassF1Score(CLASSES)

    def forward(self, series):
        return self.model(series)

    def judge(self, batch, stage):
        labels = batch[1].long()
        scores = self.model.forward(batch[0])
        values = {
            "loss": self.criterion(scores, labels),
            "acc": hit_rate(scores, labels),
            "f1": self.f1(scores, labels),
        }
        self.log_dict({f"{stage}_{name}": value for name, value in values.items()}, on_step=False, on_epoch=True)
        return values["loss"]

    def training_step(self, batch, batch_idx):
        return self.judge(batch, "train")

    def validation_step(self, batch, batch_idx):
        self.judge(batch, "val")


@shape
def tslanet(noise):
    train, val, test = draw(noise, size=(2, 16))
    module = SeriesTrainer()
    fit = loaders(Rows(train), Rows(val), drop_last=True)
    return StandIn(module, fit, train.wrong, scorer(module, test, module), {"num_sanity_val_steps": 0})


class Diagnoses(Adam):
    def __init__(self, loss_fn=F.binary_cross_entropy_with_logits):
        super().__init__()
        self.save_hyperparameters()
        self.model = mlp(TAGS)

    def forward(self, leads):
        return self.model(leads.float())

    def training_step(self, batch, batch_idx):
        leads, findings = batch
        return {"loss": self.hparams.loss_fn(self(leads), findings)}

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.hparams.loss_fn(self(batch[0]), batch[1]))


@shape
def ssm_ecg(noise):
    train, val, test = draw(noise, tags=True, size=(4, 8))
    module = Diagnoses()
    data = Loaders(FloatRows(train), FloatRows(val))
    return StandIn(module, {"datamodule": data}, train.wrong, scorer(module, test, module))


class Beats(Adam):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 8, 4, stride=4)
        self.hidden, self.out = nn.Linear(64, HIDDEN), nn.Linear(HIDDEN, CLASSES)

    def forward(self, beats):
        return self.out(self.hidden(self.conv(beats).relu().flatten(1)).relu())

    def training_step(self, batch, batch_idx):
        beats, kinds = batch
        loss = F.cross_entropy(self(beats), kinds)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))


@shape
def deep_ecg(noise):
    train, val, test = draw(noise, size=(1, 32))
    module = Beats()
    return StandIn(module, {"datamodule": Loaders(Rows(train), Rows(val))}, train.wrong, scorer(module, test, module))
