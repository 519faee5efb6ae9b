import sys

from ctxstream.streams.cli import main

sys.exit(main())
