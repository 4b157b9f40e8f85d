"""The code in the manual's pages."""

import re

from tests.support.lab import ROOT


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
