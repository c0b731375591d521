# The sizes of open_clip's coca_ViT-B-32, all trained from scratch: the like-for-like benchmark of training speed.
# It needs GROUNDING_DATA, with Flickr8k under photos/flickr8k, which is far too little to train it well.
seeds: [0]
arms: [shuffled, grounded]

data:
  train:
    path: ${GROUNDING_DATA}/photos/flickr8k/Flickr8k.token.txt
    only: ${GROUNDING_DATA}/photos/flickr8k/Flickr_8k.trainImages.txt
  max_caption_tokens: 40

model:
  text:
    tokenizer: HuggingFaceTB/SmolLM2-135M  # 49,152 tokens, against CLIP's 49,408
    config:
      model_type: gpt2
      n_layer: 12
      n_embd: 512
      n_head: 8
      n_positions: 77
      tie_word_embeddings: false
      activation_function: gelu
      embd_pdrop: 0.0
      attn_pdrop: 0.0
      resid_pdrop: 0.0
  vision:
    mode: new
    options: {model_type: vit, image_size: 224, patch_size: 32}  # 12 layers of 768
  head: {layers: 12, width: 512, heads: 8}
  embed_dim: 512

losses: {blind: 0}

train:
  steps: 30
  batch_size: 32
  new_lr: 5e-4
  weight_decay: 0.2
  log_every: 1

eval:
  tasks: [memory_colors]
  limit: 10
