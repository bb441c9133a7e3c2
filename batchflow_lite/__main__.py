import sys

from batchflow_lite.cli import main

sys.exit(main())
