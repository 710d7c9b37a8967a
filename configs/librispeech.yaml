# LibriSpeech, stored as log-mels. The source may be one subset, or the folder that holds several:
#   feedline preprocess configs/librispeech.yaml --source /data/LibriSpeech/train-clean-100
dataset: ../shards/librispeech
preprocess:
  source: {path: ../data/LibriSpeech}
  format: arrow
  speech:
    sample_rate: 16000
    store: logmel
    mels: 80
    vocabulary: {characters: " 'ABCDEFGHIJKLMNOPQRSTUVWXYZ"}
  splits: {validation: 5%, by: speaker}
pipeline:
  batch: {seconds: 400, buckets: 16}
  shortest_first: true
  normalize: corpus
  augment: [spec_augment]
  ctc_stride: 2
