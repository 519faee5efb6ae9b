"""`replay --probe` has a model answer a sample of requests, and compares its answers with what was recorded.

`cases` picks the sample during the replay. `run` then gets the answers and their `marks`.
"""
