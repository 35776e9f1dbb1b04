"""Stand-ins for image classifiers."""

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import BaseFinetuning
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, MultiStepLR, ReduceLROnPlateau
from torch.utils.data import ConcatDataset, Subset
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAccuracy, MulticlassAccuracy, MulticlassJaccardIndex

from .common import (
    CLASSES,
    EPOCHS,
    HIDDEN,
    IMAGE,
    RATE,
    ROWS,
    Adam,
    Loaders,
    Pictures,
    Rows,
    Split,
    StandIn,
    draw,
    hit_rate,
    jitter,
    loader,
    loaders,
    mlp,
    scorer,
    shape,
    trunk,
)


def scattered(train, val, parts=1, augment=False):
    """Both splits as `random_split` leaves them: subsets, in random order, of one dataset made of `parts`."""
    place = torch.randperm(len(train.y) + len(val.y))
    columns = [torch.cat([getattr(train, name), getattr(val, name)])[place.argsort()] for name in ("x", "y", "clean")]
    pieces = [Pictures(Split(*piece), augment) for piece in zip(*(c.chunk(parts) for c in columns), strict=True)]
    whole = ConcatDataset(pieces) if parts > 1 else pieces[0]
    return Subset(whole, place[:ROWS].tolist()), Subset(whole, place[ROWS:].tolist())


class Template(Adam):
    def __init__(self, net):
        super().__init__()
        self.net = net
        self.criterion = nn.CrossEntropyLoss()
        self.train_score, self.val_score = MulticlassAccuracy(CLASSES), MulticlassAccuracy(CLASSES)

    def forward(self, images):
        return self.net(images)

    def judge(self, batch, score, stage):
        images, digits = batch
        out = self.forward(images)
        result = {"loss": self.criterion(out, digits), "preds": out.argmax(1), "targets": digits}
        values = {f"{stage}/loss": result["loss"], f"{stage}/acc": score(result["preds"], digits)}
        self.log_dict(values, on_step=False, on_epoch=True)
        return result

    def training_step(self, batch, batch_idx):
        return self.judge(batch, self.train_score, "train")

    def validation_step(self, batch, batch_idx):
        return self.judge(batch, self.val_score, "val")


@shape
def hydra_template(noise):
    train, val, test = draw(noise, size=IMAGE)
    module = Template(mlp(CLASSES, nn.BatchNorm1d(HIDDEN)))
    data = Loaders(*scattered(train, val, parts=2))
    return StandIn(module, {"datamodule": data}, train.wrong, scorer(module, test, module))


class NoForward(Adam):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.criterion = nn.CrossEntropyLoss()
        self.score = MulticlassAccuracy(CLASSES)

    def training_step(self, batch, batch_idx):
        images, classes = batch
        out = self.model(images)
        loss = self.criterion(out, classes)
        self.log_dict({"train_loss": loss, "train_acc": self.score(out.max(dim=1).indices, classes)})
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_acc", hit_rate(self.model(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": MultiStepLR(optimizer, [10, 15]), "interval": "epoch"}]


@shape
def cifar10_zoo(noise):
    train, val, test = draw(noise, size=IMAGE)
    module = NoForward(mlp(CLASSES, nn.BatchNorm1d(HIDDEN)))
    data = Loaders(Pictures(train, augment=True), Pictures(val), drop_last=True)
    return StandIn(module, {"datamodule": data}, train.wrong, scorer(module, test, module.model))


class Script(Adam):
    def __init__(self):
        super().__init__()
        self.model = mlp(CLASSES, nn.LayerNorm(HIDDEN))
        self.criterion = nn.CrossEntropyLoss()

    def forward(self, images):
        return self.model(images)

    def training_step(self, batch, batch_idx):
        images, classes = batch
        scores = self(images)
        loss = self.criterion(scores, classes)
        self.log_dict({"loss": loss, "acc": hit_rate(scores, classes)})
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.criterion(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [CosineAnnealingLR(optimizer, EPOCHS, RATE / 100)]


@shape
def vit_cifar(noise):
    train, val, test = draw(noise, size=IMAGE)
    module = Script()
    fit = loaders(Pictures(train, augment=True), Pictures(val))
    return StandIn(module, fit, train.wrong, scorer(module, test, module))


def mix_with_reverse(images, classes, alpha=0.4, smoothing=0.1):
    """Like timm's Mixup: one weight a batch, the batch reversed as partner, images changed in place."""
    weight = torch.distributions.Beta(alpha, alpha).sample().item()
    images.lerp_(images.flip(0), 1 - weight)
    soft = torch.full((len(classes), CLASSES), smoothing / CLASSES, device=classes.device)
    soft.scatter_(1, classes[:, None], 1 - smoothing + smoothing / CLASSES)
    return images, weight * soft + (1 - weight) * soft.flip(0)


class SoftTargetLoss(nn.Module):
    def forward(self, scores, soft):
        return -(soft * F.log_softmax(scores, dim=-1)).sum(-1).mean()


class MixedViT(Adam):
    def __init__(self):
        from transformers import ViTConfig, ViTForImageClassification

        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = ViTConfig(image_size=4, patch_size=4, num_channels=2, num_labels=CLASSES, **sizes)
        self.net = ViTForImageClassification(config)
        self.loss_fn = SoftTargetLoss()
        self.score = MulticlassAccuracy(CLASSES)

    def forward(self, images):
        return self.net(pixel_values=images).logits

    def training_step(self, batch, _):
        images, soft = mix_with_reverse(*batch)
        scores = self(images)
        loss = self.loss_fn(scores, soft)
        self.log_dict({"train_loss": loss, "train_acc": self.score(scores.argmax(1), soft.argmax(1))}, on_epoch=True)
        return loss

    def validation_step(self, batch, _):
        self.log("val_loss", self.loss_fn(self(batch[0]), F.one_hot(batch[1], CLASSES).float()))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        schedule = CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


@shape
def vit_finetune(noise):
    train, val, test = draw(noise, size=IMAGE)
    module = MixedViT()
    data = Loaders(Pictures(train, augment=True), Pictures(val))
    return StandIn(module, {"datamodule": data}, train.wrong, scorer(module, test, module))


class Probe(L.LightningModule):
    def __init__(self, backbone):
        super().__init__()
        self.backbone = backbone.requires_grad_(False)
        self.classifier = nn.Linear(HIDDEN, CLASSES)

    def forward(self, images):
        return self.backbone(images)

    def judge(self, images, classes, stage):
        with torch.no_grad():
            features = self.backbone(images)
        scores = self.classifier(features)
        loss = F.cross_entropy(scores, classes)
        found = (scores.topk(2).indices == classes[:, None]).float().mean(0)
        self.log_dict({f"{stage}_loss": loss, f"{stage}_top1": found[0], f"{stage}_top2": found.sum()}, on_epoch=True)
        return loss

    def training_step(self, batch, batch_idx):
        self.backbone.eval()
        return self.judge(*batch, "train")

    def validation_step(self, batch, batch_idx):
        self.judge(*batch, "val")

    def configure_optimizers(self):
        return torch.optim.Adam(self.classifier.parameters(), lr=RATE)


@shape
def solo_linear(noise):
    train, val, test = draw(noise, size=IMAGE)
    module = Probe(trunk())
    fit = loaders(Pictures(train, augment=True), Pictures(val), drop_last=True)
    return StandIn(module, fit, train.wrong, scorer(module, test, lambda x: module.classifier(module(x))))


class Scenes(Rows):
    def __getitem__(self, index):
        return {"image": self.x[index], "label": self.y[index]}


class SceneTask(Adam):
    def __init__(self):
        super().__init__()
        self.model = mlp()
        self.loss = nn.CrossEntropyLoss()
        self.scores = MetricCollection([MulticlassAccuracy(CLASSES), MulticlassJaccardIndex(CLASSES)])

    def forward(self, *args, **kwargs):
        return self.model(*args, **kwargs)

    def training_step(self, *args, **kwargs):
        sample = args[0]
        out = self(sample["image"])
        hard = out.argmax(1)
        loss = self.loss(out, sample["label"])
        self.log("train_loss", loss)
        self.scores(hard, sample["label"])
        return loss

    def on_train_epoch_end(self):
        self.log_dict(self.scores.compute())
        self.scores.reset()

    def validation_step(self, *args, **kwargs):
        self.log("val_loss", self.loss(self(args[0]["image"]), args[0]["label"]))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": ReduceLROnPlateau(optimizer), "monitor": "val_loss"},
        }


@shape
def torchgeo(noise):
    train, val, test = draw(noise, size=IMAGE)
    module = SceneTask()
    data = Loaders(Scenes(train), Scenes(val))
    return StandIn(module, {"datamodule": data}, train.wrong, scorer(module, test, module))


class Thaw(BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.extractor)

    def finetune_function(self, pl_module, epoch, optimizer):
        layers = {5: pl_module.extractor[1], 10: pl_module.extractor[0]}
        if epoch in layers:
            self.unfreeze_and_add_param_group(layers[epoch], optimizer)


class Transfer(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.extractor = nn.Sequential(trunk(), nn.Linear(HIDDEN, HIDDEN))
        self.fc = nn.Sequential(nn.Linear(HIDDEN, 16), nn.ReLU(), nn.Linear(16, 1))
        self.objective = F.binary_cross_entropy_with_logits
        self.score = BinaryAccuracy()

    def forward(self, images):
        return self.fc(self.extractor(images))

    def loss(self, logit, column):
        return self.objective(input=logit, target=column)

    def training_step(self, batch, batch_idx):
        images, kinds = batch
        logit = self.forward(images)
        chance = logit.sigmoid()
        column = kinds.view(-1, 1).type_as(images)
        loss = self.loss(logit, column)
        self.log("train_acc", self.score(chance, column.int()))
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(self.forward(batch[0]), batch[1].view(-1, 1).float()))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=RATE)
        return [optimizer], [MultiStepLR(optimizer, [5, 10])]


@shape
def finetuning(noise):
    train, val, test = draw(noise, classes=2, size=IMAGE)
    module = Transfer()
    data = Loaders(Pictures(train, augment=True), Pictures(val))
    flags = {"callbacks": [Thaw()], "num_sanity_val_steps": 0}
    return StandIn(module, {"datamodule": data}, train.wrong, scorer(module, test, module), flags)


class LogProbabilities(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp(CLASSES, nn.Dropout(0.2))

    def forward(self, rows):
        return F.log_softmax(self.layers(rows), dim=1)


class Trial(Adam):
    def __init__(self):
        super().__init__()
        self.model = LogProbabilities()

    def forward(self, images):
        return self.model(images.flatten(1))

    def training_step(self, batch, batch_idx):
        images, classes = batch
        return F.nll_loss(self(images), classes)

    def validation_step(self, batch, batch_idx):
        self.log("val_acc", hit_rate(self(batch[0]), batch[1]))


@shape
def optuna(noise):
    train, val, test = draw(noise, size=IMAGE)
    module = Trial()
    return StandIn(module, {"datamodule": Loaders(*scattered(train, val))}, train.wrong, scorer(module, test, module))


class Sightings(Rows):
    def __init__(self, split):
        super().__init__(split)
        self.y, self.species = split.y.numpy(), (split.clean // 2).numpy()

    def __getitem__(self, index):
        labels = {"label": self.y[index], "label_species": self.species[index]}
        return {"original_index": index, "image": jitter(self.x[index]), **labels}


class NearestCentre(nn.Module):
    """The cosine to the nearer of each class's two centres."""

    def __init__(self, classes):
        super().__init__()
        self.weight = nn.Parameter(0.1 * torch.randn(2 * classes, HIDDEN))

    def forward(self, features):
        return F.linear(F.normalize(features), F.normalize(self.weight)).unflatten(1, (-1, 2)).max(2).values


class AngularMargin(nn.Module):
    """Widens the angle to the labelled class by that class's margin, then scales the cosines into logits."""

    def __init__(self, classes):
        super().__init__()
        self.margins = torch.linspace(0.2, 0.3, classes).numpy()

    def forward(self, cosines, labels):
        margin = torch.from_numpy(self.margins[labels.cpu().numpy()]).to(cosines)[:, None]
        widened = (cosines.clamp(-0.9999, 0.9999).acos() + margin).clamp(max=torch.pi).cos()
        own = F.one_hot(labels, len(self.margins)).float()
        return 20 * (own * widened + (1 - own) * cosines)


class Whales(Adam):
    def __init__(self):
        super().__init__()
        self.backbone, self.neck = trunk(), nn.BatchNorm1d(HIDDEN)
        self.who, self.kind = NearestCentre(CLASSES), NearestCentre(2)
        self.who_margin, self.kind_margin = AngularMargin(CLASSES), AngularMargin(2)
        self.who_loss, self.kind_loss = nn.CrossEntropyLoss(), nn.CrossEntropyLoss()

    def forward(self, images):
        features = self.neck(self.backbone(images))
        return self.who(features), self.kind(features)

    def training_step(self, batch, batch_idx):
        who, kind = self(batch["image"])
        main = self.who_loss(self.who_margin(who, batch["label"]), batch["label"])
        side = self.kind_loss(self.kind_margin(kind, batch["label_species"]), batch["label_species"])
        values = {"main": main.detach(), "side": side.detach(), "acc": hit_rate(who, batch["label"])}
        self.log_dict(values, on_step=False, on_epoch=True)
        return 0.6 * main + 0.4 * side

    def validation_step(self, batch, batch_idx):
        self.log("val_acc", hit_rate(self(batch["image"])[0], batch["label"]))


@shape
def happywhale(noise):
    train, val, test = draw(noise, size=IMAGE)
    module = Whales()
    data = Loaders(Sightings(train), Sightings(val), drop_last=True)
    return StandIn(module, {"datamodule": data}, train.wrong, scorer(module, test, lambda x: module(x)[0]))


class Student(Adam):
    def __init__(self, teacher):
        super().__init__()
        self.model = mlp(CLASSES, nn.Dropout(0.2))
        self.teacher = teacher.eval()
        self.score = MulticlassAccuracy(CLASSES)

    def forward(self, images):
        return self.model(images)

    def training_step(self, batch, batch_idx):
        images, breeds = batch
        own = self(images)
        hard = nn.CrossEntropyLoss()(own, breeds)
        with torch.no_grad():
            taught = self.teacher(images)
        heat = 2.0
        soft = nn.KLDivLoss(reduction="batchmean")(F.log_softmax(own / heat, -1), F.softmax(taught / heat, -1))
        loss = 0.5 * hard + 0.5 * heat**2 * soft
        self.score(own.argmax(1), breeds)
        self.log("train_loss", loss)
        self.log("train_acc", self.score, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.CrossEntropyLoss()(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [CosineAnnealingLR(optimizer, EPOCHS)]


@shape
def distillation(noise):
    train, val, test = draw(noise, size=IMAGE)
    teacher = Script()
    optimizer = torch.optim.Adam(teacher.parameters(), lr=RATE)
    with torch.enable_grad():
        for _ in range(30):  # As in the original, the teacher has learnt from the same labels.
            F.cross_entropy(teacher(train.x), train.y).backward()
            optimizer.step()
            optimizer.zero_grad()
    module = Student(teacher)
    data = Loaders(*scattered(train, val), drop_last=True)
    return StandIn(module, {"datamodule": data}, train.wrong, scorer(module, test, module))


class SharpnessAware(torch.optim.Optimizer):
    """Climbs along the gradient, then steps an inner optimiser from where it stood. Its own `step` is never called."""

    def __init__(self, params):
        super().__init__(params, {})
        self.inner = torch.optim.Adam(self.param_groups, lr=RATE)

    @torch.no_grad()
    def climb(self):
        params = self.param_groups[0]["params"]
        length = torch.cat([p.grad.flatten() for p in params]).norm() + 1e-12
        for p in params:
            self.state[p]["home"] = p.clone()
            p += 0.05 * p.grad / length
        self.zero_grad()

    @torch.no_grad()
    def descend(self):
        # The original leaves these gradients in place, so they add to the next climb's.
        for p in self.param_groups[0]["params"]:
            p.copy_(self.state[p]["home"])
        self.inner.step()


class TwoPasses(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.layer = nn.Linear(32, CLASSES)
        nn.init.ones_(self.layer.bias)  # Keeps every class clear of the ReLU's flat side at the start.

    def forward(self, images):
        return self.layer(images.flatten(1)).relu()

    def training_step(self, batch, batch_idx):
        images, digits = batch
        optimizer = self.optimizers()
        for move in (optimizer.climb, optimizer.descend):
            loss = F.cross_entropy(self(images), digits)
            self.manual_backward(loss)
            move()
        self.log("train_loss", loss.item())

    def configure_optimizers(self):
        return SharpnessAware(self.parameters())


@shape
def sam(noise):
    train, _, test = draw(noise, size=IMAGE)
    module = TwoPasses()
    fit = {"train_dataloaders": loader(Pictures(train), shuffle=False)}
    return StandIn(module, fit, train.wrong, scorer(module, test, module))
