"""The backbones of other libraries. Each gives a list of maps, and has their `channels`."""
