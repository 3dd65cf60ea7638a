# A Fourier neural operator for Darcy flow: from the permeability `x` to the steady pressure `y`. `data` is a folder
# with darcy_train_16.pt and darcy_test_16.pt, from the neuraloperator project; their names give the splits.
#   pipeline run catalogs/darcy.yaml --set data=./darcy
vars:
  data:

stages:
  raw:    {use: fetch, url: "${data}", dims: [sample, row, column]}
  parts:  {use: split, input: raw, within: train, fractions: {train: 0.95, val: 0.05}}
  scaled: {use: normalize, input: parts, variables: [x, y]}
  model:
    use: train
    input: scaled
    task: {use: supervised, inputs: [x], targets: [y], loss: relative_l2}
    model: {use: fno, modes: 6, width: 24, depth: 4}
    optimizer: {use: adamw, lr: 8e-3, weight_decay: 0.1}
    scheduler: {use: cosine, warmup_steps: 50}
    batch_size: 16
    epochs: 20
  scores:
    use: evaluate
    input: model
    split: test
    metrics: [relative_l2, sample_rmse, crmse, brmse, max_error, frmse]
    baselines: [climatology]
