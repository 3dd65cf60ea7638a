# A Fourier neural operator for Burgers' equation: it learns four steps at a time, and is scored on whole trajectories
# from their first frame. `data` is burgers_lowres.pt, from the neuraloperator project: 17 frames of 16 points.
#   pipeline run catalogs/burgers.yaml --set data=./burgers_lowres.pt
vars:
  data:

stages:
  raw:    {use: fetch, url: "${data}", variables: [output], dims: [sample, time, x]}
  parts:  {use: split, input: raw, fractions: {train: 0.8, val: 0.1, test: 0.1}}
  scaled: {use: normalize, input: parts}
  model:
    use: train
    input: scaled
    task: {use: forecast, rollout: 4, stride: 2}
    model: {use: fno, modes: 8, width: 24, depth: 3, periodic: true}
    optimizer: {use: adamw, lr: 5e-3}
    scheduler: {use: cosine, warmup_steps: 30}
    batch_size: 64
    epochs: 5
  scores:
    use: evaluate
    input: model
    split: test
    task: {use: forecast, rollout: 16}
    metrics: [nrmse, sample_rmse, crmse, brmse, max_error, frmse, space_time]
    baselines: [persistence]
