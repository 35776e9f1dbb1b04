# Not reproduced at full length: the tests run it for two steps.
#
# ProMix (Xiao et al., IJCAI 2023) on the worst labels of CIFAR-10N (Wei et al., ICLR 2022). It needs
# data/CIFAR-10_human.pt, from https://github.com/UCSC-REAL/cifar-10-100n.
#
# Differs: the strong view is not RandAugment's, and is drawn from the loader's augmented batch.
seed_everything: 0
model:
  class_path: lightning_noisy.ProMixModule
  init_args:
    num_classes: 10
    model:
      class_path: lightning_noisy.networks.CifarResNet
      init_args: {num_classes: 10, depth: 18}
    peer:
      class_path: lightning_noisy.networks.CifarResNet
      init_args: {num_classes: 10, depth: 18}
    clean_share: 0.5
    confidence: 0.99
    debias: 0.8
    warmup_epochs: 10
    ramp_epochs: 50
    augment:
      class_path: lightning_noisy.augment.StrongAugmentation
      init_args: {flip: true}
    optimizer:
      class_path: torch.optim.SGD
      init_args: {lr: 0.05, momentum: 0.9, weight_decay: 0.0005}
    lr_scheduler:
      class_path: torch.optim.lr_scheduler.CosineAnnealingLR
      init_args: {T_max: 600, eta_min: 0.00005}
data:
  class_path: lightning_noisy.data.TorchvisionDataModule
  init_args:
    name: CIFAR10
    root: data
    download: true
    label_file: data/CIFAR-10_human.pt
    label: worse_label
    validation_share: 0
    batch_size: 256
trainer:
  max_epochs: 600
  default_root_dir: runs/cifar10n-promix
