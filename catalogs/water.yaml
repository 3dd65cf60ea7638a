# A deep potential for liquid water, with the model of DeePMD-kit's own example:
#   pipeline run catalogs/water.yaml --set data=deepmd-kit/examples/water/data
vars:
  data:                                   # the folder that holds the systems data_0 to data_3
stages:
  frames:
    use: fetch
    format: {use: deepmd, type_map: [O, H]}
    url:
      train: ["${data}/data_0", "${data}/data_1", "${data}/data_2"]
      val: "${data}/data_3"
  stats: {use: neighbor_stats, input: frames, rcut: 6.0, sel: auto}
  lists: {use: neighbor_list, input: stats}
  model:
    use: train
    input: lists
    task: {use: potential, start_pref_e: 0.02, limit_pref_e: 1, start_pref_f: 1000, limit_pref_f: 1}
    model:
      use: deep_potential
      descriptor: {use: se_e2_a, rcut_smth: 0.5, neuron: [25, 50, 100], axis_neuron: 16, type_one_side: true}
      fitting: {neuron: [240, 240, 240]}
    optimizer: {use: adam, lr: 1e-3}
    scheduler: {use: exponential_decay, floor: 0.1, decay_steps: 50}
    batch_size: 2
    steps: 300
    log_every: 50
    log_validation: 2
    resources: {ranks: 2}
  frozen: {use: freeze, input: model}
  compressed: {use: compress, input: frozen}
  scores: {use: evaluate, input: model, split: val}
  lammps: {use: export, input: model, format: deepmd}      # model.dp, for `dp convert-backend`
