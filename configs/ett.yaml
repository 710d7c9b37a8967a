# ETTh1, hourly readings of an electricity transformer: four days in, the next day's oil temperature out.
# python scripts/train_series.py configs/ett.yaml --set preprocess.source.path=/data/ETTh1.csv
dataset: ../shards/ett
preprocess:
  source: {path: ../data/ETTh1.csv}
  splits: {validation: 20%, test: 20%}
pipeline:
  window: {length: 96, horizon: 24, targets: [OT], lead_in: true}
  batch: {size: 128}
  normalize: corpus
