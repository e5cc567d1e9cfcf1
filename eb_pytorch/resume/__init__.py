"""Keep test results, and reuse them in a later run of what can be shown to be the same build."""
