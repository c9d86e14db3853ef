"""Make Triton's interpreter refuse any access of a plan's kernel beyond its operands' storages.

Within an arena such an access lands in a neighbour, where not even compute-sanitizer sees it.
"""

import sys
import threading

from triton.runtime.interpreter import InterpreterBuilder

from memopt.runtime.instructions import InstructionWriter

_running = threading.local()


def _extent(view):
    """The bytes of its storage that are before the view, and all of them."""
    return view.offset * view.dtype.itemsize, (view.storage.replaces or view.storage).size


def bounded(run, extents):
    """`extents` is source, since they may depend on the sizes that the caller has been given."""

    def bounded_run(launch, *tensors):
        known = eval(extents, {}, sys._getframe(1).f_locals)
        starts = [tensor.data_ptr() - before for tensor, (before, _) in zip(tensors, known)]
        _running.spans = [(start, start + size) for start, (_, size) in zip(starts, known)]
        try:
            run(launch, *tensors)
        finally:
            del _running.spans

    return bounded_run


def _check_accesses(name, mask_position):
    access = getattr(InterpreterBuilder, name)

    def checked(self, pointers, *rest):
        addresses = pointers.data[rest[mask_position].data.astype(bool)]
        if (spans := getattr(_running, "spans", None)) and addresses.size:
            low, high = addresses.min(), addresses.max()
            inside = any(start <= low and high < stop for start, stop in spans)
            assert inside, f"bytes {low} to {high} are in none of {spans}"
        return access(self, pointers, *rest)

    setattr(InterpreterBuilder, name, checked)


def install():
    write_kernel = InstructionWriter.kernel

    def write_bounded_kernel(self):
        write_kernel(self)
        if self.current.in_triton:
            op = self.current.op
            callee = self.lines[-1].partition("(")[0]
            extents = self.number(tuple(map(_extent, op.kind.run(op)[1])))
            self.names[callee] = bounded(self.names[callee], extents)

    InstructionWriter.kernel = write_bounded_kernel
    _check_accesses("create_masked_load", 0)
    _check_accesses("create_masked_store", 1)
