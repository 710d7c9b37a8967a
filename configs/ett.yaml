# Forecasting on ETTh1, which has hourly readings of an electricity transformer. The model sees four days of readings,
# and predicts the oil temperature for the next day:
#   python scripts/train_series.py configs/ett.yaml --set preprocess.source.path=/data/ETTh1.csv
dataset: ../shards/ett
preprocess:
  source: {path: ../data/ETTh1.csv}
  splits: {validation: 20%, test: 20%}
pipeline:
  window: {length: 96, horizon: 24, targets: [OT], lead_in: true}
  batch: {size: 128}
  normalize: corpus
