"""Programs that run in PyTorch's Python, not in eb's. They import nothing of this package or of eb's site-packages.

Their folder is on the tests' PYTHONPATH, hence the long file names.
"""
