"""The primitives: the operators that every other one decomposes into."""

import sys

from thunder_prims import prims

sys.modules[__name__] = prims  # one module under both names, so that `thunder.prims is thunder.core.prims`
