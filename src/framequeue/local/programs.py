"""Installs programs from conda-forge into the cache folder, with no root."""

import asyncio
import logging
import shutil
from pathlib import Path

from filelock import FileLock

from framequeue.schema.errors import SetupError

log = logging.getLogger(__name__)


def conda_program(package: str, version: str, program: str, cache: Path) -> Path:
    prefix = cache / "programs" / f"{package}-{version}"
    complete = prefix / ".complete"
    prefix.mkdir(parents=True, exist_ok=True)
    with FileLock(prefix.parent / "install.lock"):
        if not (complete.exists() and (prefix / "bin" / program).exists()):
            import rattler

            shutil.rmtree(prefix)  # rattler would trust its own list of what is left there.

            async def install() -> None:
                gateway = rattler.Gateway(cache_dir=cache / "conda" / "repodata")
                found = await rattler.solve(
                    ["conda-forge"],
                    [f"{package} =={version}"],
                    gateway=gateway,
                    virtual_packages=rattler.VirtualPackage.detect(),
                )
                await rattler.install(found, prefix, cache_dir=cache / "conda" / "packages", show_progress=False)

            log.info("installing %s %s from conda-forge, once", package, version)
            try:
                asyncio.run(install())
            except Exception as error:  # rattler's errors have no base class of their own.
                raise SetupError(
                    f"cannot install {package} from conda-forge ({error}); put {program} on PATH"
                ) from error
            complete.touch()
    return prefix / "bin" / program
