# Finds the front and the back of the hippocampus in MRI volumes, with a 3-D U-Net. `data` is a folder with images/ and
# labels/, whose NIfTI files pair by name, such as those of the Medical Segmentation Decathlon's task 4.
#   pipeline run catalogs/hippocampus.yaml --set data=./hippocampus
vars:
  data:

stages:
  raw:    {use: fetch, url: "${data}"}
  parts:  {use: split, input: raw, fractions: {train: 0.7, val: 0.1, test: 0.2}}
  scaled: {use: normalize, input: parts, by_sample: true}
  model:
    use: train
    input: scaled
    task:
      use: segment
      crop: {z: 32, y: 48, x: 32}
      augment: {flip: [x], rotate: 10, zoom: 0.1, shift: 0.05}
    model: {use: unet, width: 8, depth: 3}
    optimizer: {use: adamw, lr: 5e-3}
    scheduler: {use: cosine, warmup_steps: 30}
    batch_size: 2
    steps: 1100
  masks:  {use: predict, input: model, split: test}
  scores: {use: evaluate, input: model, split: test}
