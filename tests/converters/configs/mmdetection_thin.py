# The base of the other families.
_base_ = "mmdetection_mask.py"

model = dict(data_preprocessor=dict(mean=[120, 110, 100], std=[60, 50, 70]), backbone=dict(style="pytorch"))
