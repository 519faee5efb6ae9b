"""Runs in Headroom's environment. Each line of input has arguments for its `compress`, and gets a line of messages."""

import json
import sys
from contextlib import redirect_stdout

from headroom import compress

for line in sys.stdin:
    with redirect_stdout(sys.stderr):
        compressed = compress(**json.loads(line))
    print(json.dumps(compressed.messages), flush=True)
