"""Plans on the timings of PyTorch's CI, for the tests and the benchmarks."""
import ast
import json
import re
import sys
import tempfile
from pathlib import Path

import rig

from eb_pytorch.torchtests import ci_times

CUDA_EASYCONFIG = 'PyTorch-2.9.1-foss-2024a-CUDA-12.6.0.eb'


def plan(times, cpus, gpus=None):
    """Of the suites that the stock easyconfig does not exclude. Names match by their start, as in the runner."""
    easyconfig = (rig.STOCK_EASYCONFIGS / 'p/PyTorch' / (CUDA_EASYCONFIG if gpus else rig.EASYCONFIG)).read_text()
    listed = ast.literal_eval(re.search(r'(?ms)^excluded_tests = (\{.*?^\})', easyconfig)[1])['']
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, 'times.json')).write_text(json.dumps({
            suite: seconds for suite, seconds in ci_times.read(times).items()
            if not suite.startswith(tuple(map(str.strip, listed)))}))
        return json.loads(rig.check(sys.executable, '-m', 'eb_pytorch', 'plan', '--times', file, f'--cpus={cpus}',
                                    *([f'--gpus={gpus}'] if gpus else []), '--format=json'))
