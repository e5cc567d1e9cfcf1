"""One install, step by step. `steps` is the table of contents, and `values` has what passes from step to step.

Only `steps` and the folder `eb` touch EasyBuild. Every other module here takes plain values and returns plain values.
"""
