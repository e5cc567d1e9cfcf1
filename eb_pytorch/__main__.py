import sys

from eb_pytorch.cli import main

sys.exit(main())
