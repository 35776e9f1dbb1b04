seed_everything: 0
model:
  class_path: lightning_noisy.NoisyClassifier
  init_args:
    model: {class_path: lightning_noisy.networks.MLP, init_args: {in_features: 64, num_classes: 10}}
    num_classes: 10
    optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 0.001}}
data:
  class_path: lightning_noisy.data.FileDataModule
  init_args: {path: digits}  # your file, or any LightningDataModule
trainer:
  num_nodes: 2
  devices: 4
  strategy: ddp
  precision: bf16-mixed
  max_epochs: 40
  default_root_dir: runs/job
  callbacks:
    - class_path: lightning_noisy.RobustTrainingCallback
    - class_path: lightning_noisy.LabelAuditCallback
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        dirpath: runs/job
        save_last: true
        save_on_train_epoch_end: true
        save_on_exception: true
        enable_version_counter: false  # or a restart may write last-v1.ckpt
