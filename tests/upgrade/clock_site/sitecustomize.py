"""Sets back the clock of a server under test, so that nothing in a stored fixture has expired."""

import os
import time

_real_time = time.time
_offset_seconds = float(os.environ["TEST_CLOCK_OFFSET_SECONDS"])
time.time = lambda: _real_time() + _offset_seconds
