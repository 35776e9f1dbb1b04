# Not reproduced at full length: the tests run it for two steps.
#
# DivideMix (Li, Socher and Hoi, ICLR 2020) on CIFAR-10 at the paper's 50% symmetric noise. It redraws labels among
# all ten classes, so 45% are wrong. For class-map noise it uses unlabelled_weight 0 and confidence_penalty.
#
# Differs: the ResNet-18 is not the pre-activation one. A batch is 128 examples in their natural shares, not 64
# labelled and 64 unlabelled. The two views are drawn from the loader's augmented batch, so their own shifts are
# smaller.
seed_everything: 0
model:
  class_path: lightning_noisy.DivideMixModule
  init_args:
    num_classes: 10
    warmup_epochs: 10
    threshold: 0.5
    distrust_disputed: false
    unlabelled_weight: 25.0
    ramp_epochs: 16
    mixup_alpha: 4.0
    model:
      class_path: lightning_noisy.networks.CifarResNet
      init_args: {num_classes: 10, depth: 18}
    peer:
      class_path: lightning_noisy.networks.CifarResNet
      init_args: {num_classes: 10, depth: 18}
    augment:
      class_path: lightning_noisy.augment.ImageAugmentation
      init_args: {shift: 0.0625, flip: true}
    optimizer:
      class_path: torch.optim.SGD
      init_args: {lr: 0.02, momentum: 0.9, weight_decay: 0.0005}
    lr_scheduler:
      class_path: torch.optim.lr_scheduler.MultiStepLR
      init_args: {milestones: [150], gamma: 0.1}
data:
  class_path: lightning_noisy.data.TorchvisionDataModule
  init_args:
    name: CIFAR10
    root: data
    download: true
    noise: symmetric
    noise_rate: 0.45
    validation_share: 0
    batch_size: 128
trainer:
  max_epochs: 300
  default_root_dir: runs/cifar10-dividemix
