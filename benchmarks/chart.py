"""The chart in the manual: the rates of the races that have just run."""

from benchmarks.peers import PEERS, RACES, medians

_SHOWN = [RACES[name].title for name in ("drain", "finish", "bulk")]


def draw(path):
    import matplotlib.pyplot as plt

    names = ["broker-sched", *PEERS]
    figure, panels = plt.subplots(1, len(_SHOWN), figsize=(10, 2.1), sharey=True, layout="tight")
    for panel, title in zip(panels, _SHOWN, strict=True):
        rates = [medians[title, "jobs/s"][name] for name in names]
        bars = panel.barh(names, rates, color=["#2563eb"] + ["#9ca3af"] * len(PEERS))
        panel.bar_label(bars, [f"{rate:,.0f}" for rate in rates], padding=3)
        panel.set(title=f"{title} (jobs/s)", xticks=[], xlim=(0, max(rates) * 1.3), frame_on=False)
        panel.tick_params(length=0)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=110)
