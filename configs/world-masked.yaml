# The planted world with a BERT as the text tower. The settings were chosen on world seed 100.
extends: world
seeds: [0, 1, 2]

# Masking asks for a third as many tokens. With the default's nouns and steps, not even the stated facts are learned.
world: {nouns: 96}

model:
  text:
    config:
      model_type: bert
      num_hidden_layers: 1
      hidden_size: 64
      num_attention_heads: 4
      intermediate_size: 128
      max_position_embeddings: 128
      initializer_range: 0.15
      hidden_dropout_prob: 0.0
      attention_probs_dropout_prob: 0.0
    mask_share: 0.35

train:
  steps: 1600
  embedding_lr: 3e-2
  weight_decay: 0.05
