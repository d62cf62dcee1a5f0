"""Pure selection, finishing and stopping: tensors in, tensors out. The names here are what a new strategy needs."""

from beamviz.record.entries import End, Fate, Frontier
from beamviz.strategies.beam import BeamSearch
from beamviz.strategies.protocol import Outcome, Picks, Plan, Strategy, Traits, Turn

__all__ = ["BeamSearch", "End", "Fate", "Frontier", "Outcome", "Picks", "Plan", "Strategy", "Traits", "Turn"]
