"""From a joint ATen graph to a Program of fused ops.

`lower` applies the rules, which break operators into loops; `fuse` merges neighbouring loops;
`inline` repeats cheap arithmetic wherever that saves memory traffic; `bit_masks` shrinks what is
saved. `patterns` cuts backward down to the outputs that get gradients, `tile` offers
forms of the program with smaller tensors, and `products` merges loops into each form's products.
"""

from ..capture.joint import Joint
from ..collector import collector_paused
from ..compat.symbolic import Translator
from ..ir import Program
from .bit_masks import save_comparisons_as_bits
from .fuse import fuse
from .inline import inline
from .lower import lower


@collector_paused()  # it makes many small objects, and each sweep walks the whole fx graph
def rewrite(joint: Joint, numbers: Translator) -> Program:
    fused = inline(fuse(lower(joint, numbers).without_unused())).without_unused()
    return save_comparisons_as_bits(fused).without_unused()
