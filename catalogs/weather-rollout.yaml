# Forecasts NCEP reanalysis air temperature out to 48 hours, six at a time, and writes the forecasts as zarr.
# `data` is as for weather.yaml, whose model is smaller and quicker.
#   pipeline run catalogs/weather-rollout.yaml --set data=ncep_air_temperature.zarr
vars:
  data:

stages:
  raw:    {use: fetch, url: "${data}", variables: [air]}
  parts:  {use: split, input: raw, fractions: {train: 0.7, val: 0.1, test: 0.2}}
  scaled: {use: normalize, input: parts}
  tokens: {use: tokenize, input: scaled, size: {lat: 5, lon: 6}, edge: pad}
  one_step:
    use: train
    input: tokens
    task: {use: forecast, history: 6, forcings: [time_of_day, sun]}
    model: {use: token_transformer, width: 96, depth: 3}
    optimizer: {use: adamw, lr: 3e-3, weight_decay: 0.1}
    scheduler: {use: cosine, warmup_steps: 50}
    batch_size: 16
    epochs: 24
  model:  # goes on from there, and learns to live with its own errors
    use: train
    input: tokens
    init_from: one_step
    task: {use: forecast, history: 6, forcings: [time_of_day, sun], rollout: 2}
    model: {use: token_transformer, width: 96, depth: 3}
    optimizer: {use: adamw, lr: 1e-4}
    scheduler: {use: cosine, warmup_steps: 10}
    batch_size: 16
    epochs: 1
  forecasts: {use: predict, input: model, task: {use: forecast, rollout: 8, stride: 4}}
  scores:
    use: evaluate
    input: model
    task: {use: forecast, rollout: 8}
    metrics: [rmse, bias, acc, spectrum]
    baselines: [persistence, climatology]
    regions: {arctic: {lat: [66, 90]}, subtropics: {lat: [15, 35]}}
