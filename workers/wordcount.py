"""A map-reduce over files, which is also a weekly report.

In this folder: `broker-sched dev wordcount:app`, and then `python wordcount.py ../docs`, or
`broker-sched schedules trigger weekly-report`.
"""

import logging
import re
import sys
from collections import Counter
from pathlib import Path

from broker_sched import App, Workflow, current_job

app = App("wordcount")
log = logging.getLogger("wordcount")


@app.task(name="words.files")
def list_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.md"))


@app.task(name="words.count")
def count_words(file: Path) -> dict[str, int]:
    return Counter(re.findall(r"\w{4,}", file.read_text(encoding="utf-8").lower()))


@app.task(name="words.merge")
def merge(counts: list[dict[str, int]]) -> dict[str, int]:
    top = dict(sum(map(Counter, counts), Counter()).most_common(3))
    log.info("the report for %s: %s", current_job().tick or "now", top)
    return top


flow = Workflow("wordcount", params={"folder": "../docs"})
files = flow.step("files", list_files, flow.param("folder"))
counts = flow.step("counts", count_words).for_each(files, max_parallel=4)
flow.step("top", merge, counts)

app.schedule("weekly-report", flow, cron="0 9 * * MON", timezone="Europe/Berlin", overlap="skip")

if __name__ == "__main__":
    print(app.submit_run(flow, {"folder": Path(sys.argv[1]).resolve()}).result(timeout=60)["top"])
