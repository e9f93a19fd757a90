"""Run at the start of a cluster's processes, this gives engines a prompt that kills them."""

import os
import sys

POISON = [666, 666, 666]


def install():
    from engine.scheduling.slots import SlotTable

    occupy = SlotTable.occupy

    def occupy_or_die(self, sequence, num_computed):
        if sequence.tokens.tolist() == POISON:
            os._exit(1)
        return occupy(self, sequence, num_computed)

    SlotTable.occupy = occupy_or_die


if __name__ == "sitecustomize" and any("default_worker.py" in word for word in sys.orig_argv):
    install()
