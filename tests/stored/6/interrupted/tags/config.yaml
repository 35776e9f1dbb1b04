seed_everything: 0
model:
  class_path: lightning_noisy.MultiLabelNoisyClassifier
  init_args:
    model:
      class_path: lightning_noisy.networks.BlendedMLP
      init_args:
        in_features: 3
        num_classes: 3
        hidden: 256
    num_classes: 3
    optimizer:
      class_path: torch.optim.Adam
      init_args:
        lr: 0.001
data:
  class_path: lightning_noisy.data.FileDataModule
  init_args:
    path: /tmp/tmpx_ax53qt/tags.csv
    label: null
    true_label: null
    verified: null
    reviewed: null
    inputs: null
    encoding: null
    image_size: null
    limit: null
    seed: 0
    batch_size: 128
    encoder: null
    corrections: null
    ignore: null
    label_separator: null
    positive: null
    rules: false
    answers:
    - auto
    image_folder: null
    num_workers: null
    keep_given_labels: true
trainer:
  max_epochs: 6
  precision: 32-true
  callbacks:
  - class_path: lightning.pytorch.callbacks.ModelCheckpoint
    init_args:
      monitor: val_loss
      mode: min
  - class_path: lightning_noisy.data.BlendCallback
    init_args: {}
