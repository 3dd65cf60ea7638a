# Forecasts one variable of an unstructured mesh, of scattered cells or of a grid, with a graph network.
#   pipeline run catalogs/mesh.yaml --set data=ADH_SanDiego.nc        # xugrid's sample: a day of tides in a bay
vars:
  data:
  variable: depth

stages:
  raw:    {use: fetch, url: "${data}", variables: ["${variable}"]}
  parts:  {use: split, input: raw, fractions: {train: 0.7, val: 0.1, test: 0.2}}
  scaled: {use: normalize, input: parts, per: [point]}
  model:
    use: train
    input: scaled
    task: {use: forecast, history: 3, scale_by_change: true}
    model: {use: graph_network, width: 32, depth: 4}
    optimizer: {use: adamw, lr: 5e-3}
    scheduler: {use: cosine, warmup_steps: 10}
    batch_size: 2
    steps: 100
  scores: {use: evaluate, input: model, baselines: [persistence]}
