"""Run the suites: our scheduler inside eb, driving PyTorch's own runner through standalone/eb_pytorch_shim.py."""
