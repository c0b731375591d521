# Small towers from scratch on Flickr8k, for benchmarks/time_to_recall.py. It needs GROUNDING_DATA.
seeds: [0]
arms: [shuffled, grounded]

data:
  train:
    path: ${GROUNDING_DATA}/photos/flickr8k/Flickr8k.token.txt
    only: ${GROUNDING_DATA}/photos/flickr8k/Flickr_8k.trainImages.txt
  test:
    path: ${GROUNDING_DATA}/photos/flickr8k/Flickr8k.token.txt
    only: ${GROUNDING_DATA}/photos/flickr8k/Flickr_8k.devImages.txt
  max_caption_tokens: 24

model:
  text:
    vocab_size: 2048
    config:
      model_type: gpt2
      n_layer: 2
      n_embd: 128
      n_head: 4
      n_positions: 128
      activation_function: gelu
      embd_pdrop: 0.0
      attn_pdrop: 0.0
      resid_pdrop: 0.0
  vision:
    mode: new
    options:
      model_type: vit
      image_size: 64
      patch_size: 16
      hidden_size: 192
      intermediate_size: 768
      num_hidden_layers: 4
      num_attention_heads: 3
  head: {layers: 2, width: 128, heads: 4}
  image_projection: {patches: true}
  word_projection: {hidden: 128}
  embed_dim: 128

losses: {blind: 0}

train:
  steps: 600
  batch_size: 64
  captions_per_image: 5
  read_every: 4
  vision_lr: 5e-4
  patch_dropout: 0.25
  checkpoint_every: 1000

eval:
  tasks: [memory_colors]
  limit: 10
