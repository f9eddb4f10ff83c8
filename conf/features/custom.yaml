# A class or function that returns an nn.Module. Add its arguments with +features.NAME=VALUE.
_target_: null
