"""The limit on variants, for what symbolic sizes cannot cover."""

VARIANT_LIMIT = 32  # calls that may make new ones
_IN_A_CALL = 128  # one frame may serve many layers: those of DenseNet-201 have 98 shapes
LIMIT_REACHED = (
    f"the limit of {VARIANT_LIMIT} planned variants is reached, as the model's code fixes sizes or "
    "other values that keep changing. Pad inputs to fewer shapes, and keep Python floats that "
    "change between calls in tensors"
)


class Limit:
    def __init__(self) -> None:
        self._calls = self._in_call = self._largest = 0
        self._call = -1

    def allows(self, call: int, size: int) -> bool:
        """One more variant, in the model's `call`-th call. The largest input always gets one."""
        if call != self._call:
            if self._calls >= VARIANT_LIMIT and size <= self._largest:
                return False
            self._calls, self._in_call, self._call = self._calls + 1, 0, call
            self._largest = max(self._largest, size)
        self._in_call += 1
        return self._in_call <= _IN_A_CALL
