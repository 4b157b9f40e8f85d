"""Finds a RabbitMQ to run, downloading conda-forge's build into the user's cache if need be."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import filelock
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn

from broker_sched.model.errors import ConfigError

DEFAULT_VERSION = "4.2"


def rabbitmq_folders(version: str) -> list[Path]:
    """Returns the folders to put on PATH. The first holds `rabbitmq-server`."""
    try:
        prefix = installed("RabbitMQ", "rabbitmq-server", version)
    except Exception as error:  # rattler's exceptions have no common base.
        if on_path := shutil.which("rabbitmq-server"):
            # Debian's is a wrapper that switches to the system's own user and data.
            debian = Path("/usr/lib/rabbitmq/bin")
            return [debian if debian.is_dir() else Path(on_path).resolve().parent]
        fix = "install broker-sched with its `local` extra"
        if not isinstance(error, ImportError):
            fix = f"downloading RabbitMQ {version} from conda-forge failed ({error}). Try again"
        raise ConfigError(
            f"no RabbitMQ to start: {fix}, put rabbitmq-server on PATH, or set BROKER_SCHED_URL"
        ) from None
    return [prefix / "lib/rabbitmq/sbin", prefix / "bin"]


def installed(title: str, package: str, version: str) -> Path:
    """Installs a package from conda-forge unless it is cached, and returns its prefix."""
    import platformdirs

    cache = platformdirs.user_cache_path("broker-sched", ensure_exists=True)
    prefix = cache / f"{title.lower()}-{version}"
    complete = prefix / ".complete"
    with filelock.FileLock(cache / "install.lock"):
        if not complete.exists():
            download = _download(
                title=f"{title} {version}",
                spec=f"{package} {version}.*",
                prefix=prefix,
                packages=cache / "packages",
            )
            # On a new thread, because the caller's may be running an event loop already.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(asyncio.run, download).result()
            complete.touch()
    return prefix


async def _download(title: str, spec: str, prefix: Path, packages: Path) -> None:
    import rattler
    from rattler.install import InstallerReporter

    columns = TextColumn(f"Downloading {title}, once"), BarColumn(), DownloadColumn()
    with Progress(*columns, console=Console(stderr=True)) as progress:
        bar = progress.add_task("", total=None)
        records = await rattler.solve(
            ["conda-forge"],
            [spec],
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        total = sum(record.size or 0 for record in records)
        received: dict[int, int] = {}

        class Reporter(InstallerReporter):
            def on_populate_cache_start(self, operation: int, package_name: str) -> int:
                return operation

            def on_download_start(self, cache_entry: int) -> int:
                return cache_entry

            def on_download_progress(self, download_idx: int, done: int, *_: Any) -> None:
                received[download_idx] = done
                progress.update(bar, total=total, completed=sum(received.values()))

        reporter = Reporter()  # type: ignore[abstract]  # The other callbacks do nothing.
        await rattler.install(records, prefix, packages, show_progress=False, reporter=reporter)
        progress.update(bar, total=total, completed=total)
