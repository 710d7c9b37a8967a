# A small DQN that finds the centre of the anterior hippocampus (Medical Segmentation Decathlon, task 4) on a CPU:
#   python scripts/train_dqn.py configs/hippocampus_dqn_cpu.yaml --set preprocess.source.path=/data/hippocampus
dataset: ../shards/hippocampus-dqn
preprocess:
  source: {path: ../data/hippocampus}
  volume: {intensity: {percentiles: [1, 99]}, dtype: uint8, label_dtype: uint8, centroids: [1]}
  splits: {test: 20%}
environment:
  agents: 32
  crop: 15
  max_steps: 60
  # The scans are cropped around the hippocampus, so its position is easy to guess. Placing each scan at a random
  # offset in a larger search area prevents that.
  field: 64
replay: {capacity: 50000, batch_size: 48, warmup: 2000, steps_per_update: 16}
dqn:
  filters: [16, 32]
  kernels: [3, 3]
  padding: valid
  dense: [128]
  target_every: 200
  updates: 6000
  learning_rate: 0.001
  exploration: 30%
