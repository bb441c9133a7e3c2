import sys

from batchflow_lite.cli.command import main

sys.exit(main())
