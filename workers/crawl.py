"""A crawl whose children find more children. It measures a tree of folders.

In this folder: `broker-sched dev crawl:app`, and then `broker-sched submit crawl.crawl .. --wait`.
"""

from pathlib import Path

from pydantic import BaseModel

from broker_sched import App, AsyncSteps, GiveUp, Limit, StepFailed

app = App("crawl")


class Listing(BaseModel):
    folders: list[Path]
    files: int


def list_folder(folder: Path) -> Listing:
    try:
        entries = [entry for entry in folder.iterdir() if not entry.is_symlink()]
    except (FileNotFoundError, PermissionError) as error:
        raise GiveUp(str(error)) from None
    folders = sorted(entry for entry in entries if entry.is_dir())
    return Listing(folders=folders, files=len(entries) - len(folders))


# A parent that waits holds no permit, so a limit cannot make a deep tree wait for itself.
@app.durable(limits=[Limit("disk", concurrency=4)])
async def crawl(steps: AsyncSteps, folder: Path) -> int:
    """Counts the files in a folder and below it. A folder that cannot be read counts as empty."""
    listing = await steps.run("list", list_folder, folder)
    children = [crawl.prepare(each) for each in listing.folders]
    counts = await steps.gather("below", children, return_exceptions=True)
    return listing.files + sum(count for count in counts if not isinstance(count, StepFailed))
