"""Stand-ins for graph and node classifiers, on an imitation of PyTorch Geometric's containers."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy

from .common import BATCH, CLASSES, HIDDEN, ROWS, WIDTH, Adam, Loaders, StandIn, draw, hit_rate, scorer, shape


class Data:
    """Tensors by attribute or by key. It is no mapping or dataclass, and Lightning moves it through `to`."""

    def __init__(self, **tensors):
        self.__dict__["_store"] = tensors

    def __getattr__(self, name):
        if name not in self.__dict__.get("_store", ()):
            raise AttributeError(name)
        return self._store[name]

    def __setattr__(self, name, value):
        self._store[name] = value

    def __getitem__(self, name):
        return self._store[name]

    __setitem__ = __setattr__

    def __contains__(self, name):
        return name in self._store

    def __iter__(self):
        return iter(self._store.items())

    def __copy__(self):
        return type(self)(**self._store)

    def keys(self):
        return list(self._store)

    def to(self, device, non_blocking=False):
        self._store.update({name: value.to(device, non_blocking=non_blocking) for name, value in self})
        return self


class Batch(Data):
    """Several graphs as one. `batch` holds each node's graph and `ptr` each graph's first node."""

    @classmethod
    def from_data_list(cls, graphs):
        sizes = torch.tensor([len(graph.x) for graph in graphs])
        ptr = F.pad(sizes.cumsum(0), (1, 0))
        joined = {name: torch.cat([g[name] for g in graphs]) for name, _ in graphs[0] if name != "edge_index"}
        edges = torch.cat([g.edge_index + start for g, start in zip(graphs, ptr.tolist(), strict=False)], 1)
        return cls(**joined, edge_index=edges, batch=torch.repeat_interleave(sizes), ptr=ptr)

    @property
    def num_graphs(self):
        return len(self.ptr) - 1


class GraphLoader(DataLoader):
    """Always uses its own collate function, whichever it is given."""

    def __init__(self, dataset, batch_size=1, shuffle=False, **options):
        options.pop("collate_fn", None)
        super().__init__(dataset, batch_size, shuffle, collate_fn=Batch.from_data_list, **options)


def gather_neighbours(x, edge_index):
    return x.index_add(0, edge_index[1], x[edge_index[0]])


def rings(split):
    graphs = []
    for index, row in enumerate(split.x):
        nodes = torch.arange(3 + index % 4)
        x = row + torch.randn(len(nodes), WIDTH)
        graphs.append(Data(x=x, edge_index=torch.stack([nodes, nodes.roll(1)]), y=split.y[index, None]))
    return graphs


class Graphs(Loaders):
    def train_dataloader(self):
        return GraphLoader(self.train_set, BATCH, shuffle=True)

    def val_dataloader(self):
        return GraphLoader(self.val_set, BATCH)


class WholeGraphs(Adam):
    def __init__(self):
        super().__init__()
        self.conv = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.BatchNorm1d(HIDDEN), nn.ReLU())
        self.classifier = nn.Sequential(nn.Dropout(0.2), nn.Linear(HIDDEN, 2))
        self.score = MulticlassAccuracy(2)

    def forward(self, x, edge_index, batch):
        nodes = self.conv(gather_neighbours(x, edge_index))
        return self.classifier(nodes.new_zeros(int(batch.max()) + 1, HIDDEN).index_add(0, batch, nodes))

    def training_step(self, data, batch_idx):
        scores = self(data.x, data.edge_index, data.batch)
        loss = F.cross_entropy(scores, data.y)
        self.score(scores.softmax(-1), data.y)
        self.log("train_acc", self.score, on_step=False, on_epoch=True, batch_size=len(data.y))
        return loss

    def validation_step(self, data, batch_idx):
        self.log("val_acc", hit_rate(self(data.x, data.edge_index, data.batch), data.y), batch_size=len(data.y))


@shape
def pyg_gin(noise):
    train, val, test = draw(noise, classes=2)
    module, fresh = WholeGraphs(), Batch.from_data_list(rings(test))
    accuracy = scorer(module, test, lambda _: module(fresh.x, fresh.edge_index, fresh.batch))
    return StandIn(module, {"datamodule": Graphs(rings(train), rings(val))}, train.wrong, accuracy)


class NodeNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.drop, self.last = nn.Linear(WIDTH, HIDDEN), nn.Dropout(0.1), nn.Linear(HIDDEN, CLASSES)

    def forward(self, x, edge_index):
        return self.last(self.drop(self.first(gather_neighbours(x, edge_index) / 3).relu()))


class Nodes(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.criterion = NodeNetwork(), nn.CrossEntropyLoss()

    def forward(self, data, mode="train"):
        scores, chosen = self.model(data.x, data.edge_index), getattr(data, f"{mode}_mask")
        return self.criterion(scores[chosen], data.y[chosen]), hit_rate(scores[chosen], data.y[chosen])

    def training_step(self, batch, batch_idx):
        loss, right = self.forward(batch, mode="train")
        self.log_dict({"train_loss": loss, "train_acc": right}, batch_size=1)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_acc", self.forward(batch, mode="val")[1], batch_size=1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


@shape
def node_gnn(noise):
    """`wrong` covers every node. Only training nodes have wrong labels, and the test nodes give the accuracy."""
    train, val, test = draw(noise)
    x, y = torch.cat([train.x, val.x, test.x]), torch.cat([train.y, val.clean, test.clean])
    clean = torch.cat([train.clean, val.clean, test.clean])
    nodes = torch.arange(len(y))
    chain = (clean + torch.rand(len(y))).argsort()  # Neighbours along it nearly always share a class.
    edges = torch.stack([chain, chain.roll(1)])
    edges = torch.cat([edges, edges.flip(0)], 1)
    in_train, in_test = nodes < ROWS, nodes >= ROWS + len(val.y)
    graph = Data(x=x, edge_index=edges, y=y, train_mask=in_train, val_mask=~(in_train | in_test), test_mask=in_test)
    module, both = Nodes(), GraphLoader([graph])
    accuracy = scorer(module, test, lambda _: module.model(x, edges)[in_test])
    return StandIn(module, {"train_dataloaders": both, "val_dataloaders": both}, y != clean, accuracy)
