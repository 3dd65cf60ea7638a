# Fine-tunes Microsoft's Aurora on a zarr store where it lies. `data` has WeatherBench 2's names, every six hours.
#   pipeline run examples/aurora.yaml --set data=s3://lab/era5.zarr
vars:
  data:
  pretrained: true   # false starts from random weights, and downloads nothing

stages:
  raw:
    use: fetch
    url: "${data}"
    in_place: true
    variables: [2m_temperature, 10m_u_component_of_wind, 10m_v_component_of_wind, mean_sea_level_pressure,
                geopotential, u_component_of_wind, v_component_of_wind, temperature, specific_humidity,
                land_sea_mask, geopotential_at_surface, soil_type]
  parts: {use: split, input: raw, fractions: {train: 0.8, test: 0.2}}
  model:
    use: train
    input: parts
    task: "aurora_task.py:AuroraForecast"
    model: {use: "aurora_task.py:small", pretrained: "${pretrained}"}
    freeze: [backbone]
    optimizer: {use: adamw, lr: 1e-4}
    scheduler: {use: cosine, warmup_steps: 10}
    clip_norm: 1
    batch_size: 1
    steps: 1000
  scores: {use: evaluate, input: model, baselines: [persistence]}
