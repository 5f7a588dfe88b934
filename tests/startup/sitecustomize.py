"""Python imports this file first in the processes that tests start. It saves each a second.

That second goes to the garbage collector, which walks over torch's objects again and again during
the import, and once more at the exit.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
