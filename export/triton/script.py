"""The script that starts Triton on a repository."""

PLUGIN_LIBRARY = "libroihead_tensorrt.so"

_HEADER = """\
#!/bin/sh
# Serves this repository where tritonserver is installed, as in NVIDIA's container. Flags pass through.
here=$(dirname -- "$(readlink -f -- "$0")")
export LD_LIBRARY_PATH="$here${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
"""
_CHOOSE_ADDRESS = """\
# Only this machine can connect, unless the first argument is an address to listen on, such as 0.0.0.0.
address=127.0.0.1
case "${1-}" in
    "" | -*) ;;
    *) address=$1; shift ;;
esac
set -- --http-address="$address" --grpc-address="$address" --metrics-address="$address" "$@"
"""
_AVOID_SPECIAL_CHARACTERS = """\
# Triton's Python backend gives a model's path to a shell unquoted. A path with a space or the like gets a plain alias.
case "$here" in
    *[!A-Za-z0-9_./-]*)
        if ls "$here"/*/*/model.py >/dev/null 2>&1; then
            exec 9<"$here"
            here=/proc/$$/fd/9
        fi ;;
esac
"""
_PREPARATION = _CHOOSE_ADDRESS + _AVOID_SPECIAL_CHARACTERS


def serve_script(loads_plugins: bool) -> str:
    """Returns the text of serve.sh."""
    return _HEADER + _PREPARATION + _start_server(loads_plugins)


def is_serve_script(contents: bytes) -> bool:
    """Tells whether a file is an unedited serve.sh, of this release or of one that had no `_PREPARATION`."""
    rest = contents.replace(_PREPARATION.encode(), b"")
    return any(rest == (_HEADER + _start_server(loads_plugins)).encode() for loads_plugins in (False, True))


def _start_server(loads_plugins: bool) -> str:
    flags = '--model-repository="$here"'
    if loads_plugins:
        flags += f' --backend-config=tensorrt,plugins="$here/{PLUGIN_LIBRARY}"'
    return f'exec tritonserver {flags} "$@"\n'
