# Not reproduced at full length: the tests run it for two steps.
#
# SOP+ (Liu et al., ICML 2022) on the worst labels of CIFAR-10N (Wei et al., ICLR 2022). It needs
# data/CIFAR-10_human.pt, from https://github.com/UCSC-REAL/cifar-10-100n.
#
# Differs: the ResNet-18 is not the pre-activation one, and the strong view is not AutoAugment's.
seed_everything: 0
model:
  class_path: lightning_noisy.NoisyClassifier
  init_args:
    num_classes: 10
    model:
      class_path: lightning_noisy.networks.CifarResNet
      init_args: {num_classes: 10, depth: 18}
    optimizer:
      class_path: torch.optim.SGD
      init_args: {lr: 0.02, momentum: 0.9, weight_decay: 0.0005}
    lr_scheduler:
      class_path: torch.optim.lr_scheduler.CosineAnnealingLR
      init_args: {T_max: 300, eta_min: 0.0002}
data:
  class_path: lightning_noisy.data.TorchvisionDataModule
  init_args:
    name: CIFAR10
    root: data
    download: true
    label_file: data/CIFAR-10_human.pt
    label: worse_label
    validation_share: 0
    batch_size: 128
trainer:
  max_epochs: 300
  default_root_dir: runs/cifar10n-sop-plus
  callbacks:
    - class_path: lightning_noisy.SOPCallback
      init_args:
        lr_u: 10.0
        lr_v: 10.0
        warm_up: false
        consistency: 0.9
        balance: 0.1
        augment:
          class_path: lightning_noisy.augment.StrongAugmentation
          init_args: {flip: true}
