"""`ctxstream process`: the Faust worker. The only package that imports Faust.

To follow a turn, read `app` (the two agents), `intake`, `sessions` and `writer` (the write order).
`tenure` runs them for as long as one assignment of partitions lasts, and `worker` is the process around that.
"""
