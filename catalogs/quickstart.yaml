# Forecasts next year's mean air temperature over North America, from a climate model run that ships here.
#   pipeline run catalogs/quickstart.yaml
vars:
  data: data/A1B_north_america.nc

stages:
  raw:    {use: fetch, url: "${data}", variables: [air_temperature]}
  parts:  {use: split, input: raw, fractions: {train: 0.7, val: 0.1, test: 0.2}}
  scaled: {use: normalize, input: parts}
  tokens: {use: tokenize, input: scaled, size: {latitude: 5, longitude: 7}, edge: pad}
  model:
    use: train
    input: tokens
    task: {use: forecast, history: 4, lead: 1}
    model: {use: token_transformer, width: 64, depth: 2}
    optimizer: {use: adamw, lr: 3e-3}
    scheduler: {use: cosine, warmup_steps: 10}
    batch_size: 16
    epochs: 10
    resources: {ranks: 2}
  scores:
    use: evaluate
    input: model
    split: test
    metrics: [rmse, mae, bias]
    baselines: [persistence, climatology]
