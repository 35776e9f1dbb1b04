"""Stand-ins for classifiers of medical images."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Subset, WeightedRandomSampler

from .common import (
    HIDDEN,
    IMAGE,
    RATE,
    ROWS,
    TAGS,
    WIDTH,
    Adam,
    Loaders,
    Rows,
    StandIn,
    draw,
    jitter,
    scorer,
    shape,
    trunk,
)


class Slides(Rows):
    def __init__(self, split):
        self.x = [row + torch.randn(3 + index % 6, WIDTH) for index, row in enumerate(split.x)]
        self.y = split.y.tolist()


class BagNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch, self.head = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, 2)

    def forward(self, **inputs):
        scores = self.head(self.patch(inputs["data"]).relu().mean(1))
        return {"logits": scores, "Y_prob": scores.softmax(1), "Y_hat": scores.argmax(1)}


class SlideReader(Adam):
    def __init__(self):
        super().__init__()
        self.model, self.loss = BagNetwork(), nn.CrossEntropyLoss()
        self.right = [0, 0]

    def on_train_epoch_start(self):
        self.right = [0, 0]

    def training_step(self, batch, batch_idx):
        bag, label = batch
        out = self.model(data=bag, label=label)
        loss = self.loss(out["logits"], label)
        self.right[int(label)] += int(out["Y_hat"]) == int(label)
        return {"loss": loss}

    def validation_step(self, batch, batch_idx):
        return {**self.model(data=batch[0], label=batch[1]), "label": batch[1]}


@shape
def transmil(noise):
    train, val, test = draw(noise, classes=2, rows=100)
    module, bags = SlideReader(), Slides(test).x
    data = Loaders(Slides(train), Subset(Slides(val), range(5)), batch_size=1)
    accuracy = scorer(module, test, lambda _: torch.cat([module.model(data=bag[None])["logits"] for bag in bags]))
    flags = {"accumulate_grad_batches": 2, "num_sanity_val_steps": 0}
    return StandIn(module, {"datamodule": data}, train.wrong, accuracy, flags)


class Radiographs(Rows):
    def __init__(self, split):
        self.x, self.y = split.x, split.y.float()
        flat = split.x.flatten(1)
        self.sex, self.group = (flat[:, 0] > flat[:, 5]).long(), flat[:, [1, 6, 11]].argmax(1)

    def __getitem__(self, index):
        labels = {"label_disease": self.y[index], "label_sex": self.sex[index], "label_race": self.group[index]}
        return {"image": jitter(self.x[index]), **labels}


class ThreeTasks(L.LightningModule):
    """Each optimiser gets a forward pass of its own, as it did under `optimizer_idx`."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.backbone = trunk()
        self.disease, self.sex, self.group = (nn.Linear(HIDDEN, size) for size in (TAGS, 2, 3))
        self.group_weights = torch.ones(3)

    def forward(self, images):
        features = self.backbone.forward(images)
        return self.disease(features), self.sex(features), self.group(features)

    def losses(self, batch):
        disease, sex, group = self.forward(batch["image"])
        return (
            F.binary_cross_entropy(disease.sigmoid(), batch["label_disease"]),
            F.cross_entropy(sex, batch["label_sex"]),
            F.cross_entropy(group, batch["label_race"], weight=self.group_weights.type_as(group)),
        )

    def training_step(self, batch, batch_idx):
        for task, optimizer in enumerate(self.optimizers()):
            loss = self.losses(batch)[task]
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
            self.log(f"train_loss_{task}", loss)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.losses(batch)[0])

    def configure_optimizers(self):
        heads = (self.disease, self.sex, self.group)
        return [torch.optim.Adam([*self.backbone.parameters(), *head.parameters()], lr=RATE) for head in heads]


@shape
def chexploration(noise):
    train, val, test = draw(noise, tags=True, size=IMAGE)
    module = ThreeTasks()
    data = Loaders(Radiographs(train), Radiographs(val))
    return StandIn(module, {"datamodule": data}, train.wrong, scorer(module, test, lambda x: module(x)[0]))


class Breasts(Rows):
    def __getitem__(self, index):
        return tuple(jitter(self.x[index])), self.y[index, None].float()


class FocalLoss(nn.Module):
    def forward(self, logit, label):
        chance = logit.sigmoid()
        right = (label * chance + (1 - label) * (1 - chance)).clamp(min=1e-7)
        return -((1 - right) ** 2 * right.log()).mean()


class TwoViews(Adam):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Flatten(), nn.Linear(WIDTH // 2, HIDDEN), nn.ReLU())
        self.fc, self.loss = nn.Linear(2 * HIDDEN, 1), FocalLoss()

    def forward(self, views):
        return self.fc(torch.cat([self.backbone(view) for view in views], 1))

    def training_step(self, batch, batch_idx):
        views, cancer = batch
        loss = self.loss(self.forward(views), cancer)
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(self.forward(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


@shape
def rsna_two_view(noise):
    train, val, test = draw(noise, classes=2, size=(2, 1, 4, 4))
    module = TwoViews()
    balanced = WeightedRandomSampler(1 / train.y.bincount()[train.y], ROWS, replacement=True)
    data = Loaders(Breasts(train), Breasts(val), sampler=balanced)
    flags = {"accumulate_grad_batches": 2, "gradient_clip_val": 10}
    return StandIn(
        module, {"datamodule": data}, train.wrong, scorer(module, test, lambda x: module(x.unbind(1))), flags
    )
