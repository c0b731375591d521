seeds:
- 0
device: cpu
data:
  train:
  - path: world
    weight: null
    caption_field: null
    images: null
    only: null
    split: null
    size: null
    image_column: null
    caption_column: null
    label_column: null
    templates: []
  validation:
  - path: world
    weight: null
    caption_field: null
    images: null
    only: null
    split: null
    size: null
    image_column: null
    caption_column: null
    label_column: null
    templates: []
  test:
  - path: world
    weight: null
    caption_field: null
    images: null
    only: null
    split: null
    size: null
    image_column: null
    caption_column: null
    label_column: null
    templates: []
  text: null
  max_caption_tokens: 64
  max_bad_share: 0.05
  drop_stating: false
world:
  seed: 0
  nouns: 24
  images_per_noun: 2
model:
  text:
    name: null
    config:
      model_type: gpt2
      n_layer: 1
      n_embd: 8
      n_head: 2
      n_inner: 8
      n_positions: 64
      initializer_range: 0.05
      activation_function: gelu
      embd_pdrop: 0.0
      attn_pdrop: 0.0
      resid_pdrop: 0.0
    tokenizer: null
    vocab_size: 300
    narrow_first_block: false
    mask_share: 0.15
  vision:
    library: transformers
    name: null
    mode: new
    image_size: null
    test_image_size: null
    grid: null
    options:
      model_type: vit
      image_size: 8
      patch_size: 4
      hidden_size: 8
      intermediate_size: 8
      num_hidden_layers: 1
      num_attention_heads: 2
  teacher: null
  head:
    layers: 1
    width: 4
    heads: 1
  image_projection:
    patches: false
    hidden: 0
    dropout: 0.0
  word_projection:
    hidden: 0
    dropout: 0.0
  embed_dim: 4
  hub_correction: 0.0
losses:
  imagine: 1.0
  token_contrastive: 0.3
  contrastive: 0.0
  siglip: 1.0
train:
  steps: 4
  batch_size: 8
  captions_per_image: 1
  read_every: null
  accumulate: 1
  lr: 0.002
  embedding_lr: 0.01
  vision_lr: null
  new_lr: 0.001
  frozen_text_layers: 0
  frozen_vision_layers: 0
  patch_dropout: 0.0
  weight_decay: 0.3
  warmup: 0.1
  clip_norm: 1.0
  precision: auto
  compile: false
  activation_checkpointing: false
  parallel: ddp
  trackers: []
  log_every: 1
  validate_every: 50
  checkpoint_every: 2
  threads: null
say: null
instruct: null
eval:
  tasks:
  - world_color
  limit: 6
  shots: 0
  readouts:
  - similarity
  - imagination
verdict:
  primary: world_color
  subset: all
  margin: 0.05
  target_effect: 0.05
arms:
  grounded:
    images: matched
    trained: true
    says: false
    losses: {}
    controls: []
sweep: null
