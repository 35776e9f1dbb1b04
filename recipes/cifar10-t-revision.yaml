# Not reproduced at full length: the tests run it for two steps.
#
# T-Revision (Xia et al., NeurIPS 2019) on CIFAR-10 with 20% symmetric noise.
#
# Differs: one SGD runs throughout, where the authors warm up without momentum and revise with Adam at 5e-7. The two
# rates of the revision are therefore ours, and untuned: after the schedule, 1e-6 for the network and 1e-4 for the
# slack. The slack trains on the likelihood; slack_loss: reweighting gives the paper's loss.
seed_everything: 0
model:
  class_path: lightning_noisy.TRevisionModule
  init_args:
    num_classes: 10
    epochs: [20, 200, 200]
    correction: reweighting
    estimator: anchors
    quantile: 0.97
    revision_lr_scale: 0.01
    slack_lr: 0.01
    model:
      class_path: lightning_noisy.networks.CifarResNet
      init_args: {num_classes: 10, depth: 18}
    optimizer:
      class_path: torch.optim.SGD
      init_args: {lr: 0.01, momentum: 0.9, weight_decay: 0.0001}
    lr_scheduler:
      class_path: torch.optim.lr_scheduler.MultiStepLR
      init_args: {milestones: [60, 100], gamma: 0.1}
data:
  class_path: lightning_noisy.data.TorchvisionDataModule
  init_args:
    name: CIFAR10
    root: data
    download: true
    noise: symmetric
    noise_rate: 0.2
    validation_share: 0.1
    batch_size: 128
trainer:
  max_epochs: 420
  default_root_dir: runs/cifar10-t-revision
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {monitor: val_accuracy, mode: max}
