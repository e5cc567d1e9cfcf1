"""Refuse a copy of the easyblock or the hooks of release 0.1.0, which import this module, with the way out.

eb leaves such a copy in the reprod folder of each installation.
"""
from easybuild.tools.build_log import EasyBuildError

from eb_pytorch import __version__, paths

raise EasyBuildError('This easyblock or hooks file is a copy from easybuild-pytorch 0.1.0, and %s is installed. '
                     'Use --include-easyblocks=%s and --hooks=%s.', __version__, paths.EASYBLOCK, paths.HOOKS)
