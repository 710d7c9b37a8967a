# nnU-Net's recipe for the hippocampus (Medical Segmentation Decathlon, task 4), with five folds:
#   python scripts/train_unet.py configs/hippocampus_unet.yaml --set preprocess.source.path=/data/hippocampus --out run
dataset: ../shards/hippocampus-unet
preprocess:
  source: {path: ../data/hippocampus}
  volume: {orientation: RAS, spacing: median, intensity: zscore, label_dtype: uint8, compress: true}
pipeline:
  batch: {size: 4}
  fold: {index: 0, count: 5}
  channels: first
  patch: {size: [32, 48, 32], foreground: 0.33, classes: even}
  augment: [nnunet]
