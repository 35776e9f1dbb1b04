"""Stand-ins for classifiers of tables."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate
from torchmetrics.classification import MulticlassF1Score
from torchmetrics.functional.classification import multiclass_accuracy

from .common import BATCH, CLASSES, HIDDEN, WIDTH, Adam, Loaders, Rows, StandIn, draw, jitter, mlp, scorer, shape, trunk


class Table(Rows):
    def __init__(self, split):
        self.x, self.y = split.x[:, 2:].numpy(), split.y[:, None].numpy()
        self.categories = torch.bucketize(split.x[:, :2].contiguous(), torch.tensor([-1.0, 1.0])).numpy()

    def __getitem__(self, index):
        return {"target": self.y[index], "continuous": self.x[index], "categorical": self.categories[index]}


class TableModel(Adam):
    def __init__(self):
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(3, 1) for _ in range(2))
        self.backbone, self.head, self.loss = trunk(), nn.Linear(HIDDEN, CLASSES), nn.CrossEntropyLoss()

    def forward(self, batch):
        embedded = [embed(batch["categorical"][:, column]) for column, embed in enumerate(self.embeddings)]
        features = self.backbone(torch.cat([*embedded, batch["continuous"]], 1))
        return {"logits": self.head(features), "backbone_features": features}

    def judge(self, batch, stage):
        out = self(batch)
        penalty = sum(value for key, value in out.items() if "regularization" in key)
        loss = self.loss(out["logits"].squeeze(), batch["target"].squeeze()) + penalty
        guess = out["logits"].squeeze().softmax(-1).argmax(-1)
        self.log(f"{stage}_loss", loss)
        self.log(f"{stage}_acc", multiclass_accuracy(guess, batch["target"].squeeze(), CLASSES), on_epoch=True)
        return loss

    def training_step(self, batch, batch_idx):
        return self.judge(batch, "train")

    def validation_step(self, batch, batch_idx):
        self.judge(batch, "val")


@shape
def pytorch_tabular(noise):
    train, val, test = draw(noise)
    module = TableModel()
    accuracy = scorer(module, test, lambda _: module(default_collate(list(Table(test))))["logits"])
    return StandIn(module, {"datamodule": Loaders(Table(train), Table(val))}, train.wrong, accuracy)


class ColumnLoader:
    """Like Merlin's loader: it shuffles and cuts whole columns itself, and yields `(columns, None)`."""

    def __init__(self, split, shuffle):
        self.columns = {"X": split.x, "cell_type": split.y[:, None], "idx": torch.arange(len(split.y))[:, None]}
        self.rows, self.shuffle = len(split.y), shuffle

    def __len__(self):
        return self.rows // BATCH

    def __iter__(self):
        order = torch.randperm(self.rows) if self.shuffle else torch.arange(self.rows)
        for rows in order.split(BATCH)[: len(self)]:
            yield {name: column[rows] for name, column in self.columns.items()}, None


class Cells(L.LightningDataModule):
    def __init__(self, train, val):
        super().__init__()
        self.train_split, self.val_split = train, val

    def train_dataloader(self):
        return ColumnLoader(self.train_split, shuffle=True)

    def val_dataloader(self):
        return ColumnLoader(self.val_split, shuffle=False)


class Gated(nn.Module):
    """Like TabNet, returns the logits and the negative entropy of its mask over the features."""

    def __init__(self):
        super().__init__()
        self.gate, self.net = nn.Linear(WIDTH, WIDTH), mlp()

    def forward(self, genes):
        mask = self.gate(genes).softmax(1)
        return self.net(genes * (1 + mask)), (mask * (mask + 1e-10).log()).sum(1).mean()


class CellTyper(Adam):
    def __init__(self, class_weights):
        super().__init__()
        self.classifier, self.f1 = Gated(), MulticlassF1Score(CLASSES)
        self.register_buffer("class_weights", class_weights)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        columns = batch[0]
        for name in ("cell_type", "idx"):
            columns[name] = columns[name].squeeze()
        return columns

    def forward(self, genes):
        return self.classifier(genes)

    def training_step(self, batch, batch_idx):
        scores, sparsity = self(jitter(batch["X"]))
        loss = F.cross_entropy(scores, batch["cell_type"], weight=self.class_weights) - 1e-3 * sparsity
        self.log_dict({"train_loss": loss, "train_f1": self.f1(scores.argmax(1), batch["cell_type"])})
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch["X"])[0], batch["cell_type"]))


@shape
def sctab(noise):
    train, val, test = draw(noise)
    module = CellTyper(torch.linspace(0.7, 1.3, CLASSES))
    return StandIn(module, {"datamodule": Cells(train, val)}, train.wrong, scorer(module, test, lambda x: module(x)[0]))
