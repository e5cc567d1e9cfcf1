"""Install the oldest Python that the plugin supports, from conda-forge, in the given folder."""
import os
import sys
from pathlib import Path

from eb_pytorch.demo import prebuilt

folder = Path(sys.argv[1])
prebuilt.install_conda_packages(['python 3.9.*', 'pip'], folder, folder.with_name('packages'))
os._exit(0)  # a thread of rattler can abort a Python that shuts down right after it has worked
