"""From a joint ATen graph to a Program of fused ops.

`lower` applies the rules, which break operators into loops; `fuse` merges neighbouring loops;
`inline` repeats cheap arithmetic wherever that saves memory traffic; `bit_masks` shrinks what is
saved; `prune` drops what is unused.
"""

from ..capture.joint import Joint
from ..collector import collector_paused
from ..ir import Program
from .bit_masks import save_comparisons_as_bits
from .fuse import fuse
from .inline import inline
from .lower import lower
from .prune import drop_unused


@collector_paused()  # it makes many small objects, and each sweep walks the whole fx graph
def rewrite(joint: Joint) -> Program:
    fused = drop_unused(inline(fuse(drop_unused(lower(joint)))))
    return drop_unused(save_comparisons_as_bits(fused))
