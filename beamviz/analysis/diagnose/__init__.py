"""Find out why a call went wrong, by experiment.

1. `case` holds the call, and `symptoms` measures what is wrong with its output.
2. Each function in the list `checks` looks at the case and names suspects: a fact, and a change to try.
3. `investigate` has `beamviz.experiments` find the fewest of those changes that meet the `goal`. Their suspects are the
   causes. Any other is at most a note, and a note gives no advice.
4. `many_rows` does that for the rows of a report, and `outcomes` decides whether each of them has passed.
"""
