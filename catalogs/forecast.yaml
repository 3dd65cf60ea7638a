# The standard forecasting recipe on NCEP reanalysis air temperature, out to 48 hours. `data` is as for weather.yaml.
#   pipeline run catalogs/forecast.yaml --set data=ncep_air_temperature.zarr
vars:
  data:

stages:
  raw:    {use: fetch, url: "${data}", variables: [air]}
  parts:  {use: split, input: raw, fractions: {train: 0.7, val: 0.1, test: 0.2}}
  scaled: {use: normalize, input: parts}
  model:
    use: train
    input: scaled
    task:
      use: forecast
      history: 5
      forcings: [time_of_day, sun]
      loss: weighted_mse
      scale_by_change: true
      rollout: 3
      rollout_schedule: {after: 14}  # one lead for 14 epochs, then two, then three
    model: {use: unet, width: 24, depth: 2, positions: 8, tendencies: true}  # on a global grid, add periodic: [lon]
    optimizer: {use: adamw, lr: 4e-3, weight_decay: 0.05}
    scheduler: {use: cosine, warmup_steps: 50}
    batch_size: 8
    epochs: 16
  scores:
    use: evaluate
    input: model
    task: {use: forecast, rollout: 8}
    metrics: [rmse, bias, acc]
    baselines: [persistence, climatology, linear]
