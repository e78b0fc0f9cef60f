"""python -m ladle"""

import sys

from ladle._cli import main

sys.exit(main())
