"""Run recorded traffic through the worker's own step, with no worker, and compare configurations on it.

    plan = Plan((Side("small", small), Side("large", large)), scored=True)
    totals = await replay(plan, FileSource("chats.jsonl").items())

`run.replay` deals the sessions of one of the `sources` out to shards. In each `shard`, a `player` steps a session under
one configuration, and `scores` judges the requests. `summary`, `table` and `report` show the `totals`. `tune` runs many
such replays, `inspect` and the console use one player, and `probe` has a model answer a sample of the requests.
"""
