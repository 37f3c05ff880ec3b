"""What a shared library exports and links to, on any architecture."""

import re
import subprocess

ENTRY_POINTS = {
    "roihead": {
        "roihead_describe",
        "roihead_check_attributes",
        "roihead_prepare",
        "roihead_run",
        "roihead_group_tiles",
    },
    "roihead_torch": set(),  # it registers its ops as it is loaded
    "roihead_onnxruntime": {"RegisterCustomOps"},
    "roihead_tensorrt": {"getCreators", "setLoggerFinder"},
}
_SYSTEM = r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so|ld-linux"


def _read(path, part):
    return subprocess.check_output(["readelf", "--wide", part, path], text=True)


def assert_self_contained(path):
    name = path.stem.removeprefix("lib")
    exported = re.findall(r"(?:GLOBAL|WEAK|UNIQUE) +\w+ +\d+ (\S+)", _read(path, "--dyn-syms"))
    assert set(exported) == ENTRY_POINTS[name]
    needed = re.findall(r"NEEDED.*\[(.+)\]", _read(path, "--dynamic"))
    assert "libc.so.6" in needed
    beyond_the_system = [library for library in needed if not re.match(_SYSTEM, library)]
    assert beyond_the_system == (["libtorch_cpu.so"] if name == "roihead_torch" else [])
