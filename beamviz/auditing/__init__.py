"""Audit a whole test set: read the rows, run and explain each, keep a journal, and sum up."""

from beamviz.auditing.result import Audit
from beamviz.auditing.running import audit

__all__ = ["Audit", "audit"]
