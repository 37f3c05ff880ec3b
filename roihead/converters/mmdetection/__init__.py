"""Reads the configs of MMDetection 2 and 3, and live models of version 3. An absent key has MMDetection's default.

`python_file.py` and `embedded_config.py` turn a file into data, and `config.py` turns that into a description, with a
module for each section. `live.py` describes a live model.
"""
