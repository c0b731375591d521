# The best recipe found for Flickr8k retrieval in 20 minutes on two cores, with a vision tower that has read no text.
# It was tuned on the dev split. It needs GROUNDING_DATA, with Flickr8k under photos/flickr8k.
seeds: [0]
arms: [shuffled, grounded]

data:
  train:
    path: ${GROUNDING_DATA}/photos/flickr8k/Flickr8k.token.txt
    only: ${GROUNDING_DATA}/photos/flickr8k/Flickr_8k.trainImages.txt
  test:
    path: ${GROUNDING_DATA}/photos/flickr8k/Flickr8k.token.txt
    only: ${GROUNDING_DATA}/photos/flickr8k/Flickr_8k.testImages.txt
  max_caption_tokens: 32

model:
  text: {name: distilbert/distilgpt2}
  vision: {name: facebook/dinov2-base, mode: frozen, image_size: 140, test_image_size: 196, grid: 3}
  head: {layers: 1}
  image_projection: {patches: true, hidden: 1024, dropout: 0.4}
  word_projection: {hidden: 1024, dropout: 0.2}
  embed_dim: 256
  hub_correction: 0.75

losses: {blind: 0, caption: 0.3, anchor: 0}

train:
  steps: 360
  batch_size: 250
  captions_per_image: 5
  read_every: 20
  tune: nothing
  weight_decay: 1.5
  checkpoint_every: 180

eval:
  tasks: [memory_colors]
  limit: 10
