"""Our flags, as a workflow, a script or pytest's addopts spells them."""

import re
from typing import Any

from pytest_ortperf.config.flags import FLAGS

FILES = ("*.toml", "*.ini", "*.cfg", "*.yml", "*.yaml", "*.sh", "*Jenkinsfile", "*Makefile", "*noxfile.py")
_THAT_CAN_WEAKEN = (
    *("tolerance", "budget", "stored-tolerance", "max-time", "strict", "placement", "method", "update"),
    *("report-only", "base", "against", "baselines", "require-eps", "code"),
)
# In a list, as in TOML or Python, quotes and a comma stand between a flag and its value.
_FLAG = re.compile(r"""--ort-([a-z-]+)(?=(?:(?:=|["']?,?[ \t]+)["']?([^\s"'\]]+))?)""")


def flags_in(text: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in _FLAG.findall(re.sub(r"(?m)(^|\s)#.*", "", text)):
        if name in _THAT_CAN_WEAKEN:
            metavar, is_repeatable, _ = FLAGS[name]
            found[name] = True if metavar is None else [*found.get(name, []), value] if is_repeatable else value
    return found
