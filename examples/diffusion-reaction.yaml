# Simulates PDEBench's diffusion-reaction equation, and writes a file in its layout for catalogs/pde-autoencoder.yaml.
#   pipeline run examples/diffusion-reaction.yaml --json        # `file` is where it lies; with --cache s3://..., on S3
stages:
  simulated: {use: simulate, samples: 20, cells: 64, partition_rows: 4}  # published: 1000 samples of 128 cells
  hdf5:      {use: write_pdebench, input: simulated}
