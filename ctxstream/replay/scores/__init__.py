"""Judge requests from the outside, with no LLM. `docs/replay.md` defines each score.

`request` reads what is new in each request, `needs` says what it should hold, and the `scorer` compares the two.
"""
