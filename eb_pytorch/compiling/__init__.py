"""Accompany the compile: cache each file, let it start when its memory is free, and record it.

CMake runs the `launcher` in front of each compiler and linker. The launcher asks the `gate`, a thread in eb, for its
turn. The gate does the I/O, and leaves the decisions to `admission`. One `session` holds all of this for an install.
"""
