import sys

from thunder.cli import main

sys.exit(main())
