"""Keeps a forked child from ever closing the ONNX Runtime sessions that it inherited.

Closing a session waits for the session's threads. The child lacks those threads, and would wait forever. An extra
reference that is never released keeps each session open, even while Python exits.
"""

import ctypes
import os
import weakref

_session_owners: weakref.WeakSet[object] = weakref.WeakSet()


def keep_open_in_children(session_owner: object) -> None:
    """Makes any child that is forked while this object lives keep it forever."""
    _session_owners.add(session_owner)


def _leak_parents_sessions() -> None:
    for owner in _session_owners:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


os.register_at_fork(after_in_child=_leak_parents_sessions)
