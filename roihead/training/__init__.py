"""`roihead train`: from labelled images to a run folder with a checkpoint and an ONNX file.

`config`, `schedule`, `splits`, `digests`, `planning`, `tile_choice` and `band_statistics`, which measure the data and
make the plan, import no torch. Neither do `preview` and `inspection`, with which `roihead inspect` shows that plan.
"""
