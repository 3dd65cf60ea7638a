# An ensemble forecast of air temperature, by the task in flow_matching.py.
#   pipeline run examples/flow-matching.yaml --set data=ncep_air_temperature.zarr
vars:
  data:

stages:
  raw:    {use: fetch, url: "${data}", variables: [air]}
  parts:  {use: split, input: raw, fractions: {train: 0.9, val: 0.09, test: 0.01}}
  scaled: {use: normalize, input: parts}
  model:
    use: train
    input: scaled
    task: {use: "flow_matching.py:FlowMatching", variable: air, history: 4}
    model: {use: unet, width: 16, depth: 2, positions: 8}
    optimizer: {use: adamw, lr: 5e-3}
    scheduler: {use: cosine, warmup_steps: 50}
    batch_size: 8
    epochs: 4
  scores: {use: evaluate, input: model}
