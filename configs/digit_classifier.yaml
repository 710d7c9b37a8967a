# Classifies the Free Spoken Digit Dataset: scripts/train_classifier.py configs/digit_classifier.yaml
# 7_jackson_3.wav is a seven, spoken by Jackson. There are six speakers, so each fold validates on one whom the model
# has never heard.
dataset: ../shards/digit-classifier
preprocess:
  source:
    path: ../data/spoken-digits
    id_pattern: "{digit}_{speaker}_*"
  speech: {sample_rate: 8000, mels: 40, store: pcm}
pipeline:
  fields: [digit]
  fold: {index: 0, count: 6, by: speaker, stratify: digit}
  batch: {size: 32, buckets: 3}
  normalize: utterance
  augment:
    - speed: {factors: [0.85, 0.92, 1, 1.08, 1.15]}
    - noise: {snr_db: [10, 40]}
    - spec_augment: {frequency_masks: 1, frequency_width: 6, time_masks: 1, time_share: 15%}
