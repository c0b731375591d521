# The planted world with a Switch-style mixture of experts: each token goes to one of four.
extends: world
seeds: [0, 1, 2]

model:
  text:
    config:
      model_type: olmoe
      num_experts: 4
      num_experts_per_tok: 1
      norm_topk_prob: false  # Normalized, one expert's weight is always 1, and the router would learn nothing.
      num_hidden_layers: 1
      hidden_size: 64
      num_attention_heads: 4
      num_key_value_heads: 4
      intermediate_size: 128
      max_position_embeddings: 128
      initializer_range: 0.05
      tie_word_embeddings: true

losses: {balance: 0.01}
