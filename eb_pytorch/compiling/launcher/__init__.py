"""The program that CMake runs in front of each compiler and linker.

It starts thousands of times, in `python -IS` and from the copy of this folder that launcher_copy.py makes. So it
imports only the modules in here, and next to nothing else.
"""
# How many architectures nvcc compiles at once. The gate may lower it, and it has no effect on the object file.
NVCC_THREADS = '--threads='
