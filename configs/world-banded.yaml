# The planted world with GPT-3's attention, as GPT-Neo has it: a dense layer, then one that sees a band of tokens.
extends: world
seeds: [0, 1, 2]

model:
  text:
    config:
      model_type: gpt_neo
      num_layers: 2
      attention_types: [[[global, local], 1]]
      window_size: 3  # Captions have up to eight tokens.
      hidden_size: 64
      num_heads: 4
      intermediate_size: 128
      max_position_embeddings: 128
      initializer_range: 0.05
      activation_function: gelu
