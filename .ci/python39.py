"""Install conda-forge's Python 3.9, the oldest that we support, in the given folder."""
import asyncio
import sys

import rattler


async def install(folder: str) -> None:
    records = await rattler.solve(['conda-forge'], ['python 3.9.*', 'pip'],
                                  virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, target_prefix=folder, show_progress=False)


asyncio.run(install(sys.argv[1]))
