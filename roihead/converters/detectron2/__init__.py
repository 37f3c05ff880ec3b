"""Reads detectron2's configs and live models. In a config, an absent key has detectron2's default.

| Source | The file becomes data in | The data becomes a description in |
|---|---|---|
| YAML with the section MODEL | `yaml_file.py` | `config.py` |
| Python ("lazy") config | `lazy_file.py` | `lazy.py` |
| Live model | | `live.py` |
"""
