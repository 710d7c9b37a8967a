# The full-size landmark DQN. It needs a GPU, and a batch is 22 MB. The source is two list files, paired line by line:
# one names the images, and the other their landmark files, which hold `x,y,z` lines.
dataset: ../shards/landmark-dqn
preprocess:
  source:
    images: ../data/landmarks/image_files.txt
    landmarks: ../data/landmarks/landmark_files.txt
    landmark_space: voxel
  volume: {orientation: RAS, spacing: 1, intensity: {percentiles: [10, 99]}, dtype: uint8}
  splits: {test: 20%}
environment:
  agents: 16
  landmark: 0
  crop: 45
  history: 4
  scales: [[3, 9], [2, 3], [1, 1]]
replay: {capacity: 100000, batch_size: 48, warmup: 5000, steps_per_update: 4, gamma: 0.9}
dqn:
  filters: [32, 32, 64, 64]
  kernels: [5, 5, 4, 3]
  dense: [512, 256, 128]
  target_every: 2500
  updates: 500000
