# Forecasts NCEP reanalysis air temperature six hours ahead. `data` is a zarr store, a netCDF file or a glob
# that has air(time, lat, lon), such as xarray's tutorial set `air_temperature`:
#   pipeline run catalogs/weather.yaml --set data=s3://weather/ncep_air_temperature.zarr
# S3 is reached through AWS's usual variables and profiles; AWS_ENDPOINT_URL names another server.
vars:
  data:

stages:
  raw:    {use: fetch, url: "${data}", variables: [air]}
  parts:  {use: split, input: raw, fractions: {train: 0.7, val: 0.1, test: 0.2}}
  scaled: {use: normalize, input: parts}
  tokens: {use: tokenize, input: scaled, size: {lat: 5, lon: 6}, edge: pad}
  model:
    use: train
    input: tokens
    task: {use: forecast, history: 4, lead: 1, forcings: [time_of_day, sun]}
    model: {use: token_transformer, width: 64, depth: 2}
    optimizer: {use: adamw, lr: 4e-3}
    scheduler: {use: cosine, warmup_steps: 30}
    batch_size: 32
    epochs: 10
    resources: {ranks: 2}
  scores:
    use: evaluate
    input: model
    split: test
    metrics: [rmse, mae, bias]
    baselines: [persistence, climatology]
