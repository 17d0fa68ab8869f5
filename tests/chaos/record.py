"""What a run has counted and found."""

import threading
from collections import Counter


class Record:
    def __init__(self, on_finding=lambda finding: None):
        self.findings = []
        """Broken promises. Each starts with its kind, such as `wrong bytes:`."""
        self.counts = Counter()
        self.longest_calls = Counter()
        self._on_finding = on_finding
        self._lock = threading.Lock()

    @property
    def kinds(self):
        return {finding.partition(":")[0] for finding in self.findings}

    def find(self, finding):
        self.findings.append(finding)
        self._on_finding(finding)

    def count(self, **amounts):
        with self._lock:
            self.counts.update(amounts)

    def time(self, name, seconds, deadline):
        with self._lock:
            self.counts["calls"] += 1
            self.longest_calls[name] = max(seconds, self.longest_calls[name])
        if seconds > deadline:
            self.find(f"late call: {name} took {seconds} s, and its deadline is {deadline} s")
