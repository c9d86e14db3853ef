"""Make Triton's interpreter refuse any access of a plan's kernel beyond its operands' storages.

Within an arena such an access lands in a neighbour, where not even compute-sanitizer sees it.
"""

import threading

from triton.runtime.interpreter import InterpreterBuilder

from memopt.runtime.instructions import InstructionWriter

_running = threading.local()


def _span(view, tensor):
    start = tensor.data_ptr() - view.offset * view.dtype.itemsize
    return start, start + (view.storage.replaces or view.storage).nbytes


def bounded(run, views):
    def bounded_run(launch, *tensors):
        _running.spans = list(map(_span, views, tensors))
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
            self.names[callee] = bounded(self.names[callee], op.kind.run(op)[1])

    InstructionWriter.kernel = write_bounded_kernel
    _check_accesses("create_masked_load", 0)
    _check_accesses("create_masked_store", 1)
