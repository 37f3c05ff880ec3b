"""The backbones of other libraries. Each returns a list of feature maps, whose widths are in its `channels`."""
