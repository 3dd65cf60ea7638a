# A global ensemble for wind and temperature, trained on crops of WeatherBench 2's public copy of ERA5 at 0.25 degrees.
# The store is read where it lies, and only the chosen levels are fetched. It needs `pip install 'chunkline[gcs]'`, and
# GPUs near the bucket. The plan says what an epoch will read:
#   pipeline plan catalogs/era5.yaml
# `data` may be any store of the same layout. This catalog has run on a small local one, never on the bucket itself.
vars:
  data: gs://weatherbench2/datasets/era5/1959-2023_01_10-wb13-6h-1440x721_with_derived_variables.zarr

storage:
  gs://weatherbench2: {token: anon}

stages:
  raw:
    use: fetch
    url: "${data}"
    variables: [u_component_of_wind, v_component_of_wind, temperature, 2m_temperature,
                land_sea_mask, geopotential_at_surface]
    select: {time: {start: 2017, end: 2020}, level: [500, 700, 850]}
    in_place: true
    immutable: true
  parts:
    use: split
    input: raw
    ranges: {train: {start: 2017, end: 2018}, val: {start: 2019, end: 2019}, test: {start: 2020, end: 2020}}
  scaled: {use: normalize, input: parts, sample: 400}  # all of the training rows would be 120 GB to read first
  model:
    use: train
    input: scaled
    task:
      use: masked_tokens
      window: 6
      crop: {lat: 54, lon: 108}
      token: {time: 1, lat: 18, lon: 18}
      fields:
        u_component_of_wind:
        v_component_of_wind:
        temperature: {token: {lat: 27, lon: 27}}
        2m_temperature: {weight: 0.5}
        land_sea_mask:
        geopotential_at_surface:
      mask: [{use: forecast, slices: 2}, bert]
      forcings: [time_of_day, season, sun]
      loss: {use: kernel_crps, fair: false, weighted: true}
    model:
      use: multi_field_transformer
      width: 512
      encoder: 6
      decoder: 6
      heads: 16
      dropout: 0.05
      members: 16
      fields: {land_sea_mask: {width: 64}, geopotential_at_surface: {width: 64}}
    optimizer: {use: adamw, lr: 1.5e-4, weight_decay: 0.05}
    scheduler: {use: cosine, warmup_steps: 1000, floor: 0.25}
    batch_size: 64
    steps: 100000
    buffer: 32GB
  scores:
    use: evaluate
    input: model
    task: {use: masked_tokens, stride: 10}
    batch_size: 1
    metrics: [rmse, acc, crps, spread_skill]
    baselines: [persistence, climatology]
