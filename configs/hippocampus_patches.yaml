# Augmented patches for segmentation. The source is a folder with images/ and labels/, or a task of the Medical
# Segmentation Decathlon as downloaded.
dataset: ../shards/hippocampus
preprocess:
  source: {path: ../data/hippocampus}
  volume: {orientation: RAS, spacing: 1, intensity: zscore, dtype: float16, label_dtype: uint8}
  splits: {validation: 20%}
pipeline:
  batch: {size: 8}
  patch: {size: 32, foreground: 0.33, per_volume: 2, overlap: 25%}
  augment:
    - flip: {axes: [0]}
    - affine: {degrees: 15, scale: 10%, probability: 0.5}
    - intensity_scale
    - intensity_shift
    - gaussian_noise: {std: 0.05}
