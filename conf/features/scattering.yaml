# @package _global_
features:
  name: scattering
data:
  # The published recipe scatters pixels in [0, 1].
  normalize: false
