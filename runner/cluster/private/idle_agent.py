"""Stands in for the dashboard's agent in an embedded Ray, whose raylet ends unless it has such a child.

Ray's own takes a second to start and then only waits, since there is no dashboard. This is run as a bare script.
"""

import os
import time

if __name__ == "__main__":
    raylet = os.getppid()
    while raylet != 1 and os.getppid() == raylet:  # 1 if it ended before we looked
        time.sleep(1)
