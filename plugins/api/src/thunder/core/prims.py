"""The primitives: the operators that every other one decomposes into."""

import sys
from typing import TYPE_CHECKING

from thunder_prims import prims

if TYPE_CHECKING:  # for editors
    from thunder_prims.prims import *  # noqa: F403

sys.modules[__name__] = prims  # one module under both names, so that `thunder.prims is thunder.core.prims`
