# Would a bigger LM have taught the same? The `taught` arm learns the soft labels of one that read the same captions.
extends: world
seeds: [0, 1, 2]

arms:
  text:
  shuffled:
  taught: {images: none, losses: {distill: 1}}
  grounded: {controls: [text, shuffled, taught]}

model:
  teacher:
    config:
      model_type: gpt2
      n_layer: 2
      n_embd: 128
      n_head: 4
      n_inner: 256
      n_positions: 128
      initializer_range: 0.05
      activation_function: gelu
      embd_pdrop: 0.0
      attn_pdrop: 0.0
      resid_pdrop: 0.0
