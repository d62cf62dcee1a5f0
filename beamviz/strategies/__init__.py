"""Decoding strategies, which decide at each step which candidates go on, which finish, and when the search stops.

A strategy is given scores and never calls the model. The names exported here are all that you need to write one: start
with `Strategy`, or see docs/strategies.md for an example.
"""

from beamviz.record.entries import End, Fate, Frontier
from beamviz.strategies.beam import BeamSearch
from beamviz.strategies.protocol import Decision, Picks, Plan, Strategy, Traits, Turn

__all__ = ["BeamSearch", "Decision", "End", "Fate", "Frontier", "Picks", "Plan", "Strategy", "Traits", "Turn"]
