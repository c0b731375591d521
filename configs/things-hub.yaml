# The things study on public photos: the 50,000 validation images of ImageNet (Russakovsky et al. 2015; for
# non-commercial research), from an ungated copy on the hub. It downloads about 0.9 GB, and needs no GROUNDING_DATA.
# It is tested against a local stand-in, and has not been run against the hub. Its 1,000 kinds, many of them breeds
# and species, picture fewer of the tasks' objects than those of `things`.
extends: things

data:
  train: {path: "hf://datasets/evanarlian/imagenet_1k_resized_256", split: val}
  holdout: 0.01
  text: null
