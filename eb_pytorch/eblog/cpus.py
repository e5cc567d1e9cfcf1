"""Name the CPU of a log as a record of the same machine does. On Arm, a record has the kernel's numbers."""
from __future__ import annotations

import re

# EasyBuild's or archspec's name, and the implementer and part that /proc/cpuinfo gives.
ARM_CORES = {
    'cortex_a53': '0x41 0xd03', 'cortex_a57': '0x41 0xd07', 'cortex_a72': '0x41 0xd08', 'cortex_a73': '0x41 0xd09',
    'neoverse_n1': '0x41 0xd0c', 'neoverse_v1': '0x41 0xd40', 'neoverse_n2': '0x41 0xd49', 'neoverse_v2': '0x41 0xd4f',
    'thunderx2': '0x43 0x0af', 'a64fx': '0x46 0x001', 'ampere1': '0xc0 0xac3', 'ampere1a': '0xc0 0xac4',
    'graviton': '0x41 0xd08', 'graviton2': '0x41 0xd0c', 'graviton3': '0x41 0xd40',
}


def model_in(build_stats: str) -> str | None:
    """Return the CPU model in the "Build stats" line of a log, or None if it is not known."""
    def stated(key: str) -> str:
        found = re.search(rf"""['"]{key}['"][,:] ['"]([^'"]+)""", build_stats)
        return ' '.join(found[1].split()) if found else ''

    model = stated('cpu_model')
    is_known = bool(model) and 'UNKNOWN' not in model
    for name in (model.rpartition(' ')[2].lower().replace('-', '_'), stated('cpu_arch_name')):
        if name in ARM_CORES and (not is_known or model.startswith('ARM ')):
            return f'aarch64 {ARM_CORES[name]}'
    return model if is_known else None
