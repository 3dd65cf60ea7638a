# An ensemble that fills in masked space-time tokens of NCEP reanalysis air temperature: here, the next six hours.
# `data` is a zarr store, a netCDF file or a glob that has air(time, lat, lon):
#   pipeline run catalogs/weather-masked.yaml --set data=s3://weather/ncep_air_temperature.zarr
# `--set stages.model.task.mask=interpolation` fills in a missing step instead, and `bert` random tokens.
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
      use: masked_tokens
      window: 5
      token: {time: 1, lat: 5, lon: 6}
      mask: {use: forecast, slices: 1}
      forcings: [time_of_day, season, sun]
      loss: {use: kernel_crps, fair: false, weighted: true}
    model:
      use: multi_field_transformer
      width: 64
      encoder: 1
      decoder: 2
      members: 16
    optimizer: {use: adamw, lr: 4e-3, weight_decay: 0.05}
    scheduler: {use: cosine, warmup_steps: 30}
    batch_size: 16
    epochs: 3
    resources: {ranks: 2}
  scores:
    use: evaluate
    input: model
    split: test
    metrics: [rmse, mae, crps, spread_skill, rank_histogram]
