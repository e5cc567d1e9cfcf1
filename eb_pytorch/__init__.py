"""Install PyTorch with EasyBuild. The public interface is listed in docs/architecture.rst."""

__version__ = '0.4.0'
