# Forecasts monthly ERA5 temperature and wind ten years ahead, with precipitation that is never seen and never negative.
# `data` has t2m, u10, v10 and tp on one grid:
#   pipeline run catalogs/rain.yaml --set data='era5_monthly/*.nc'
vars:
  data:

stages:
  raw:    {use: fetch, url: "${data}", variables: [t2m, u10, v10, tp]}
  parts:  {use: split, input: raw, fractions: {train: 0.7, val: 0.1, test: 0.2}}
  scaled: {use: normalize, input: parts}
  model:
    use: train
    input: scaled
    task:
      use: forecast
      history: 2
      forcings: [season]
      diagnostic: [tp]
      bounds: {tp: [0, null]}
      weights: {tp: 2}
      scale_by_change: true
      rollout: 3
      rollout_schedule: {after: 10}
    model: {use: unet, width: 16, depth: 2, positions: 8, tendencies: true}
    optimizer: {use: adamw, lr: 5e-3}
    scheduler: {use: cosine, warmup_steps: 20}
    batch_size: 4
    epochs: 12
  scores: {use: evaluate, input: model, task: {use: forecast, rollout: 1}, baselines: [persistence, climatology]}
  decade: {use: predict, input: model, task: {use: forecast, rollout: 120, stride: 36}}
