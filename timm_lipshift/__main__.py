import sys

from lipshift_cli import main

sys.exit(main())
