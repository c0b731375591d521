# The planted world's effect against the number of images of each noun. The number of steps stays the same.
extends: world
seeds: [0, 1, 2]

sweep:
  world.images_per_noun: [1, 3, 9, 27]
