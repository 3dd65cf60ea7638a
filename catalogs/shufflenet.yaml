# Tells two classes apart with ShuffleNetV2 on two ranks. A sample is two arrays, each normalised on its own.
#   pipeline run catalogs/shufflenet.yaml
# The data that ships here is 1,000 fours and nines from MNIST. For your own, give an npz file (or a folder, or
# HDF5) of arrays (sample, y, x), and their labels as JSON or CSV. On GPUs and with more data, the usual
# settings are 256 samples a rank and 200 epochs.
vars:
  arrays: data/digits/arrays.npz
  labels: data/digits/labels.json

stages:
  raw: {use: fetch, url: ["${arrays}", "${labels}"], dims: [sample, y, x]}
  parts:
    use: split
    input: raw
    fractions: {train: 0.7, val: 0.1, test: 0.2}
    shuffle: true
    stratify: label
  scaled: {use: normalize, input: parts}
  model:
    use: train
    input: scaled
    task: {use: classify, class_weights: balanced, augment: {shift: 0.05}}
    model: {use: shufflenet_v2, scale: 0.5, se: true, residual: true}
    optimizer: {use: sgd, lr: 0.01, momentum: 0.9, nesterov: true, weight_decay: 4e-5}
    scheduler: {use: multi_step, milestones: [9], gamma: 0.1}
    batch_size: 50
    epochs: 12
    sync_batch_norm: true
    log_every: 25
    resources: {ranks: 2}
  scores: {use: evaluate, input: model, split: test}
