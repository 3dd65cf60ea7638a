# Every task, model, loss and descriptor, and every stage that runs a model, at the smallest size.
stages:
  raw:    {use: fetch, url: weather.nc}
  parts:  {use: split, input: raw, fractions: {train: 0.6, val: 0.2, test: 0.2}}
  scaled: {use: normalize, input: parts}
  monthly: {use: normalize, input: parts, per: [month]}
  tokens: {use: tokenize, input: scaled, size: {lat: 3, lon: 4}, edge: pad}

  rolled: &short
    use: train
    input: monthly
    task:
      use: forecast
      history: 2
      rollout: 2
      variables: [air]
      diagnostic: [rain]
      inputs: [land]
      forcings: [time_of_day, season, sun]
      weights: {level: proportional}
      scale_by_change: true
      bounds: {rain: [0, null]}
      loss: weighted_mse
    model: {use: unet, width: 4, depth: 1, periodic: [lon], tendencies: true, positions: 2}
    optimizer: {use: sgd, lr: 1e-3, momentum: 0.9}
    batch_size: 4
    steps: 3
    deterministic: true
  in_parts: {<<: *short, accumulate: 2, clip_norm: 0.1, ema: 0.5, activation_checkpointing: true}
  cropped:
    <<: *short
    input: scaled
    task:
      use: forecast
      crop: {lat: 4, lon: 4}
      augment: {flip: both, quarter_turns: true, rotate: 10, zoom: 0.1, shift: 0.1, noise: 0.1, erase: 0.2}
      weights: {air: 2}
      loss: relative_l2
    model: {use: fno, width: 4, depth: 1, modes: 2}
  ensemble:
    <<: *short
    input: tokens
    task:
      use: forecast
      rollout: 2
      loss: {use: mix, of: [kernel_crps, crps, stats, stats_area, mse_ensemble, weighted_mse, mae]}
    model: {use: token_transformer, width: 8, depth: 1, heads: 2, members: 3}
  graph:
    <<: *short
    input: scaled
    task: {use: forecast, variables: [rain], known: [air], loss: relative_mse}
    model: {use: graph_network, width: 4, depth: 1, linear: true}
  strips:
    <<: *short
    input: scaled
    task: {use: supervised, inputs: [air], targets: [rain], crop: {time: 4, lat: 4, lon: 4}, augment: {flip: all}}
    model: {use: unet, width: 4, depth: 1}
  masked:
    <<: *short
    input: scaled
    task:
      use: masked_tokens
      window: 3
      token: {lat: 2, lon: 2}
      crop: {lat: 4, lon: 4}
      fields: {air: {levels: [850]}, rain: null, land: null}
      mask: [{use: bert, zero: 0.4, noise: 0.3, coarsen: 0.3}, {use: forecast, slices: 1}, interpolation]
      forcings: [sun]
    model: {use: multi_field_transformer, width: 32, encoder: 1, decoder: 1, heads: 2, members: 2}
  coder:
    <<: *short
    input: scaled
    task: {use: autoencode, mirror: true, loss_units: physical, loss: {use: pyramid, scales: [1, 0.5]}}
    model: {use: autoencoder, width: 2, depth: 1, blocks: 1, shortcut: true}
    optimizer: {use: sgd, lr: 1e-5}

  images:  {use: fetch, url: images.npz, dims: [sample, y, x]}
  sorted:  {use: split, input: images, fractions: {train: 0.5, val: 0.25, test: 0.25}}
  cnn:
    <<: *short
    input: sorted
    task: {use: classify, class_weights: balanced, label_smoothing: 0.1, augment: {flip: both, shift: 0.1, erase: 0.2}}
    model: {use: small_cnn, widths: [2], hidden: 4}
  shuffled:
    <<: *short
    input: sorted
    task: {use: classify, log_predictions: true}
    model: {use: shufflenet_v2, units: [1, 1, 1]}
    optimizer: {use: sgd, lr: 1e-6}
  scenes: {use: fetch, url: scenes.npz, dims: [sample, y, x]}
  drawn:  {use: split, input: scenes, fractions: {train: 0.5, val: 0.25, test: 0.25}}
  segmented:
    <<: *short
    input: drawn
    task: {use: segment, crop: {y: 8, x: 8}, ignore: 3, class_weights: {1: 2}, augment: {flip: both, rotate: 10}}
    model: {use: unet, width: 4, depth: 1}

  frames: {use: fetch, format: deepmd, url: {train: [large, small], val: held, test: other}}
  stats:  {use: neighbor_stats, input: frames, rcut: 3.0, sel: [6, 6]}
  lists:  {use: neighbor_list, input: stats}
  pooled: {use: neighbor_stats, input: frames, rcut: 3.0, sel: 12, by_type: false}
  pooled_lists: {use: neighbor_list, input: pooled}
  smooth: &potential
    <<: *short
    input: lists
    task: {use: potential, start_pref_v: 0.1, limit_pref_v: 1}
    model:
      use: deep_potential
      numb_fparam: 1
      fitting: {neuron: [4]}
      descriptor: {use: hybrid, descriptors: [{use: se_e2_a, neuron: [4], axis_neuron: 2}, {use: se_e2_r, neuron: [4]}]}
    optimizer: {use: adam, lr: 1e-4}
    batch_size: 2
  framed:
    <<: *potential
    model:
      use: deep_potential
      fitting: {neuron: [4]}
      descriptor: {use: loc_frame, sel_a: [2, 2], sel_r: [4, 4], axis_rule: [0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0]}
  attending:
    <<: *potential
    input: pooled_lists
    model: {use: deep_potential, fitting: {neuron: [4]}, descriptor: {use: se_atten, neuron: [4], attn: 4}}
    activation_checkpointing: true
  dipoles:
    <<: *potential
    input: pooled_lists
    task: dipole
    model:
      use: deep_dipole
      elements: [O]
      fitting: {neuron: [4]}
      descriptor: {use: se_atten_v2, neuron: [4], attn_layer: 0}

  usual:     {use: climatology, input: parts}
  compared:  {use: evaluate, input: graph, split: test, baselines: [persistence, linear], confidence: true}
  card:      {use: scorecard, of: [compared], against: persistence}
  latents:   {use: encode, input: scaled, model: coder}
  pruned:    {use: prune, input: cnn, sparsity: 0.5, importance: gradient, batches: 2, steps: 2}
  program:   {use: export, input: cnn}
  frozen:    {use: freeze, input: smooth}
  tabulated: {use: compress, input: frozen}
  tabulated_scores: {use: evaluate, input: tabulated, split: test}
  deviation: {use: model_deviation, input: frames, models: [smooth, framed], split: test}
  charged:
    {use: dipole_charge, input: frames, model: dipoles, sys_charge_map: [6, 1], model_charge_map: [-7], ewald_beta: 1}
