"""Run the suites: our scheduler inside eb, driving PyTorch's own runner through torch_side/eb_pytorch_shim.py."""
