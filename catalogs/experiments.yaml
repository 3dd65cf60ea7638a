# A sweep on NCEP air temperature that ends in a scorecard, and each day's ensemble as netCDF.
# `data` is a glob of netCDF files, or a zarr store, that has air(time, lat, lon) from 2013 to at least August 2014.
#   pipeline run catalogs/experiments.yaml --set data='ncep/*.nc' --jobs 2
# The second rate diverges, to show that the others go on. Run it again whenever a day's file has arrived.
vars:
  data:

stages:
  raw:    {use: fetch, url: "${data}", variables: [air], partition_rows: 256}  # a new day rewrites only the last
  parts:
    use: split
    input: raw
    ranges: {train: {end: 2014-05}, val: {start: 2014-06, end: 2014-07}, test: {start: 2014-08, end: 2014-11}}
  scaled: {use: normalize, input: parts}
  tokens: {use: tokenize, input: scaled, size: {lat: 5, lon: 6}, edge: pad}
  model:
    use: train
    input: tokens
    task: {use: forecast, history: 4, forcings: [time_of_day, sun], loss: {use: kernel_crps, fair: false}}
    model: {use: token_transformer, width: 32, depth: 1, members: 4}
    optimizer: {use: adamw}
    scheduler: {use: cosine, warmup_steps: 30}
    epochs: 4
    sweep: {optimizer.lr: [4e-3, 1e9], seed: [0, 1, 2]}
  scores:
    use: evaluate
    input: model
    task: {use: forecast, rollout: 2}
    metrics: [rmse, crps]
    baselines: [persistence, linear]
    confidence: true
  card:   {use: scorecard, of: ["scores[*]"], against: linear}

  latest: {use: select, input: raw, where: {time: {last: 7}}}  # the day's four initial times, and their history
  today:  {use: predict, input: "model[optimizer.lr=4e-3,seed=0]", data: latest, task: {use: forecast, rollout: 8}}
  file:   {use: write, input: today, url: forecasts/latest.nc, replace: true}
