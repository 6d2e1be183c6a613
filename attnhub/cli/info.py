"""`attnhub info`."""

import attnhub
from attnhub.cli.output import GpuOption, JsonFlag, print_json


def info(gpu: GpuOption = None, json: JsonFlag = False) -> None:
    """Show what each backend supports on this machine, or on a named GPU."""
    found = attnhub.capabilities(gpu)
    if json:
        print_json(found.model_dump(mode="json"))
    else:
        print(found)
