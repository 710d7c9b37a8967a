# The Free Spoken Digit Dataset. Its labels are in the file names: 7_jackson_3.wav is the word "seven", spoken by
# Jackson, in take 3. Takes 0 to 4 are the test split.
dataset: ../shards/spoken-digits
preprocess:
  source:
    path: ../data/spoken-digits
    id_pattern: "{text}_{speaker}_*"
    text_map: {0: zero, 1: one, 2: two, 3: three, 4: four, 5: five, 6: six, 7: seven, 8: eight, 9: nine}
  speech: {sample_rate: 8000, mels: 40}
  splits: {test: "*_[0-4]"}
pipeline:
  batch: {size: 32, buckets: 4}
  normalize: corpus
  augment:
    - spec_augment: {frequency_masks: 1, frequency_width: 6, time_masks: 1, time_share: 15%}
  ctc_stride: 2
