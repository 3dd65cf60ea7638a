# Compresses diffusion-reaction fields 8 times, and learns their dynamics in latent space. `data` is PDEBench's
# 2D_diff-react_NA_NA.h5, or a file in its layout, such as `simulate` and `write_pdebench` make (see docs/pde.md).
# Checkpoints lie in the cache, so this reads from S3 and checkpoints to it:
#   pipeline run catalogs/pde-autoencoder.yaml --set data=s3://pde/2D_diff-react_NA_NA.h5 --cache s3://pde/cache
# S3 is reached through AWS's usual variables and profiles; AWS_ENDPOINT_URL names another server.
vars:
  data:

stages:
  raw:
    use: fetch
    url: "${data}"
    dims: [sample, time, x, y, channel]
    coords: {time: grid/t, x: grid/x, y: grid/y}
    select: {time: {start: 1e-6}}  # frame 0 is white noise, which nothing can compress
  parts:  {use: split, input: raw, fractions: {train: 0.8, val: 0.1, test: 0.1}}  # by trajectory
  scaled: {use: normalize, input: parts}
  model:  # small enough for a CPU; 4 channels on a sixteenth of the cells stand for 2 on all
    use: train
    input: scaled
    task: {use: autoencode, loss: pyramid, mirror: true}  # the equation has the square's symmetries
    model: {use: autoencoder, width: 8, depth: 2, blocks: 1, latent_channels: 4, shortcut: true}
    optimizer: {use: adam, lr: 2e-3}
    scheduler: {use: multi_step, milestones: [4, 5], gamma: 0.1}
    batch_size: 4
    epochs: 6
    monitor: val/mse
    checkpoint: {every_epochs: 2}

  latents:        {use: encode, input: scaled, model: model}
  scaled_latents: {use: normalize, input: latents}
  dynamics:
    use: train
    input: scaled_latents
    task: {use: forecast}
    model: {use: unet, width: 24, depth: 1}
    optimizer: {use: adamw, lr: 3e-3}
    scheduler: {use: cosine, warmup_steps: 20}
    batch_size: 16
    epochs: 4
  rollout:  # decoded, and compared with the fields themselves
    use: evaluate
    input: dynamics
    task: {use: forecast, rollout: 8, stride: 8}
    metrics: [nrmse, frmse, space_time]
    baselines: [persistence]

  scores:
    use: evaluate
    input: model
    split: test
    metrics: [nrmse, sample_rmse, crmse, brmse, max_error, frmse]
    baselines: [resampled, band_limited]
