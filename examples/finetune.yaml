# Fine-tunes DINOv2 on 250 digits with LoRA, and trains the same network from scratch for comparison.
#   pipeline run examples/finetune.yaml
# The weights (88 MB) come from the Hugging Face hub. The rules under `rename` are for the names of transformers 5.27.
stages:
  raw:
    use: fetch
    url: ../benchmarks/data/mnist_5k.csv.gz
    format: {use: csv, columns: {image: [0, 783], label: 784}, shapes: {image: [28, 28]}}
  parts:  {use: split, input: raw, fractions: {train: 0.05, test: 0.1, unused: 0.85}, stratify: label}
  scaled: {use: normalize, input: parts}
  tuned:
    use: train
    input: scaled
    task: classify
    model: "backbone.py:Classifier"
    init_from: hf://facebook/dinov2-small
    init:
      rename: {"^": backbone., attention.query: q_proj, attention.key: k_proj, attention.value: v_proj, output.dense: o_proj}
      skip: [head]
    lora: {layers: ["*.q_proj", "*.v_proj"], rank: 8}
    optimizer: {use: adamw, lr: 5e-4}
    parameter_groups: {head: {lr: 2e-3}, "*.bias": {weight_decay: 0}}
    scheduler: {use: cosine, warmup_steps: 8}
    batch_size: 16
    epochs: 4
  scratch:
    use: train
    input: scaled
    task: classify
    model: "backbone.py:Classifier"
    optimizer: {use: adamw, lr: 2e-4}
    scheduler: {use: cosine, warmup_steps: 8}
    batch_size: 16
    epochs: 4
  scores:         {use: evaluate, input: tuned, metrics: [accuracy], save: false}
  scratch_scores: {use: evaluate, input: scratch, metrics: [accuracy], save: false}
