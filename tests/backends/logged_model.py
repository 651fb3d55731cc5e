"""A runtime that logs its loads and closes, and misbehaves on request. A child imports this quickly."""

import os
import time

from pipeline.runtimes.refusal import Refused
from pipeline.runtimes.session import Model


def damage():
    os.environ["DAMAGED"] = "1"


def crash_if_damaged():
    if "DAMAGED" in os.environ:
        os.abort()
    return os.getpid()


def damage_and_crash():
    damage()
    crash_if_damaged()


class Logged(Model):
    def __init__(self, log, name):
        self.log, self.name, self.runs = log, name, 0
        self.note("+")

    def run(self, feed):
        if "refuse" in feed:
            raise Refused("no")
        if "crash" in feed:
            os.abort()
        if "hang" in feed:
            time.sleep(600)
        if "damage" in feed:
            damage()
        self.runs += 1
        return {"runs": self.runs}

    def close(self):
        crash_if_damaged()
        self.note("-")

    def note(self, sign):
        with self.log.open("a") as file:
            print(sign + self.name, file=file)
