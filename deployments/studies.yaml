# The papers' experiments. A config's own `studies` have the same form, and merge over these.
transfer:
  question: Is it better to carry data to the fine grid than a model?
  variants:
    synthetic+real: {}
    real only: {periods: {synthetic: []}}
    interpolated+real: {synthesis: {method: bicubic}}
    # Baguan takes one input time, so this is the one to hold the next two against.
    synthetic+real at one time: {forecaster: {history: 1}}
    baguan+superres: {scored: upscaled, recipe: baguan, statics: [], baguan: {leads: 6, downstream: []}}
    baguan+ghr: {scored: interleaved, recipe: baguan, statics: [], baguan: {leads: 6, downstream: interleaved}}

efficiency:
  question: How much sooner do our training choices reach the error of the papers'?
  kind: efficiency
  variants:
    # At the config's width and depth. The papers' learning rates suit far larger models and longer trainings, so
    # these were tuned for `small`.
    papers:
      forecaster:
        history: 1
        network:
          overlap: 0
          calendar: tables
          increments: state
          stem: false
          prenorm: false
          conditioned: false
          mlp_ratio: 4
          synthetic_offset: false
        pretrain: {optimiser: adamw, learning_rate: 3.0e-3, weight_decay: 0.05}
        finetune: {optimiser: adamw, learning_rate: 3.0e-3, weight_decay: 0.05}
        rollout: {optimiser: adamw, learning_rate: 3.0e-4, weight_decay: 0.05}
    ours: {}

scaling:
  question: How does the error fall with the years of data?
  kind: scaling
  scored: finetune

robustness:
  question: Does super-resolution amplify noise less than a forecast does?
  kind: robustness

superres:
  question: Is a super-resolution model for each variable better than one for all?
  scored: superres
  variants:
    one a variable: {superres: {trunk_steps: 0}}
    one for all: {superres: {trunk_steps: 1, steps: 0}}

replay:
  question: Do the replay buffer's 1/k weights and random replacement help?
  variants:
    both: {}
    no random replacement: {forecaster: {rollout: {replacement: fifo}}}
    no weights: {forecaster: {rollout: {weighted: false}}}
    neither: {forecaster: {rollout: {replacement: fifo, weighted: false}}}

pretraining:
  question: Does masked pre-training help the Baguan recipe, and narrow the gap between training and validation?
  scored: finetune
  common: {recipe: baguan, statics: [], periods: {synthetic: []}, baguan: {leads: 6, downstream: []}}
  variants:
    siamese 0.75: {baguan: {pretraining: siamese, mask_ratio: 0.75}}
    siamese 0.5: {baguan: {pretraining: siamese, mask_ratio: 0.5}}
    siamese 0.95: {baguan: {pretraining: siamese, mask_ratio: 0.95}}
    mae 0.75: {baguan: {pretraining: mae, mask_ratio: 0.75}}
    none: {baguan: {pretraining: none}}
