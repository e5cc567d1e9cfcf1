"""Puts the launcher in front of what setuptools and torch.utils.cpp_extension compile.

A copy of this folder is first in the PYTHONPATH of a build's commands. That leaves CC, CXX, CUDA_HOME and PATH as they
are, so no software can take a path of ours for that of a compiler, and write it to the files that it installs.
"""
