"""Every Python of a build runs this as it starts, so it must not fail in any release of Python, however old."""
import os
import sys

_itself = sys.modules[__name__]
try:  # noqa: SIM105 (contextlib is slow to import)
    __import__('eb_pytorch_setuptools')
except Exception:
    pass

# EasyBuild's Python finds its packages through a sitecustomize of its own, which this one hides.
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
del sys.modules[__name__]
try:
    __import__(__name__)
except ImportError:
    sys.modules[__name__] = _itself
